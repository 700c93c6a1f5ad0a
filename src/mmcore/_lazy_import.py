"""Functions of slow-to-import modules, imported on their first call."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from mmcore._parallel import create_fork_safe_lock

# Threads that import overlapping SciPy subpackages at once can deadlock on the module locks.
_IMPORT_LOCK = create_fork_safe_lock()


def import_on_call(module_name: str, function_name: str) -> Callable[..., Any]:
    """Return a function that imports `module_name` when first called, and forwards each call."""

    @cache
    def import_function() -> Any:
        with _IMPORT_LOCK:
            return getattr(import_module(module_name), function_name)

    return lambda *args, **kwargs: import_function()(*args, **kwargs)
