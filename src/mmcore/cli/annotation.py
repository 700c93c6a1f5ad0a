"""The output paths of ``identify --annotate``, which replace only earlier annotations."""

import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from mmcore.datasets.names import normalize_name
from mmcore.media.formats import get_media_kind
from mmcore.report.annotation import is_annotation
from mmcore.report.output import check_writable_directory


def plan_annotations(
    paths: Sequence[Path], arguments: Sequence[Path], directory: Path
) -> tuple[list[Path], dict[Path, Path]]:
    """Return the files to identify, and the output path under `directory` of each image.

    Earlier annotations in `directory` are dropped from `paths`, unless they are among `arguments`.
    """
    check_writable_directory(directory)
    resolved_directory, named_paths = os.path.realpath(directory), set(arguments)
    inputs = [
        path
        for path in paths
        if path in named_paths
        or not Path(os.path.realpath(path)).is_relative_to(resolved_directory)
        or not is_annotation(path)
    ]
    roots = [path if path.is_dir() else path.parent for path in arguments]
    images = [path for path in inputs if get_media_kind(path) == "image"]
    return inputs, _assign_output_paths(images, roots, directory)


def _split_absolute_path(path: Path) -> tuple[str, ...]:
    """Return the parts of the absolute path, none of which is "..", without following links."""
    return Path(os.path.abspath(path)).parts  # noqa: PTH100


def _assign_output_paths(
    image_paths: Sequence[Path], roots: Sequence[Path], directory: Path
) -> dict[Path, Path]:
    """Return a distinct JPEG path for each image: its own below the common ancestor of `roots`.

    Raise FileExistsError if one is an input, or exists and is not an earlier annotation.
    """
    # commonpath would refuse paths on different drives.
    levels = zip(*map(_split_absolute_path, roots), strict=False)
    common_count = max(1, len(list(takewhile(lambda names: len(set(names)) == 1, levels))))
    inputs = {os.path.realpath(path) for path in image_paths}
    outputs: dict[Path, Path] = {}
    used_keys: set[str] = set()
    for path in image_paths:
        name = path.name if path.suffix.lower() in (".jpg", ".jpeg") else f"{path.name}.jpg"
        output = first_choice = directory.joinpath(
            *_split_absolute_path(path)[common_count:-1], name
        )
        number = 1
        # The output's file system may ignore case and Unicode normalization.
        while (key := normalize_name(str(output)).casefold()) in used_keys:
            number += 1
            output = first_choice.with_stem(f"{first_choice.stem}-{number}")
        used_keys.add(key)
        if os.path.realpath(output) in inputs or (
            os.path.lexists(output) and not is_annotation(output)
        ):
            raise FileExistsError(
                f"{output}: an input or another file of yours, so it won't be replaced; "
                "choose another directory for --annotate"
            )
        outputs[path] = output
    return outputs
