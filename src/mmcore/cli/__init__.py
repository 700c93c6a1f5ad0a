"""The ``mmcore`` command."""

from mmcore.cli.app import main

__all__ = ["main"]
