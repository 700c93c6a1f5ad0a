"""Subcommands that list and download the pretrained models of the neural recipe."""

from typing import Annotated

import typer

from mmcore.cli.terminal import print_line


def list_models(context: typer.Context) -> None:
    """Show the neural recipe's pretrained models, and where each one is on this computer."""
    if context.invoked_subcommand is not None:
        return
    from mmcore.backends.pretrained.store import MODELS, find_model, has_published_checksum

    for model in MODELS.values():
        if (path := find_model(model)) is None:
            status = f"not downloaded ({model.url})"
        else:
            status = str(path) if has_published_checksum(model, path) else f"damaged ({path})"
        print_line(f"{model.name:<9} {model.task:<16} {status}")


def download_models(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, every model.")
    ] = None,
) -> None:
    """Download missing or damaged models into $MMCORE_MODELS, or else the Hugging Face cache."""
    from mmcore._validation import check_choice
    from mmcore.backends.pretrained.store import MODELS, download_model

    for name in names or ():
        check_choice(name, "NAME", MODELS)
    for name in names or MODELS:
        print_line(f"{name:<9} {download_model(MODELS[name])}")
