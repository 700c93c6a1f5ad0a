"""Copies of photographs with a labeled box around each face."""

import io
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from mmcore.media.image import read_rgb_image

# The JPEG comment that tells an earlier annotation, which may be replaced, from a user's file.
_MARKER = b"mmcore annotation"
_MAX_SIDE = 4096
_MIN_LABEL_HEIGHT, _MIN_IMAGE_WIDTH = 16, 320
_NAMED_COLOR, _UNNAMED_COLOR = "#00B386", "#E69F00"


class FaceLabel(NamedTuple):
    """A box, as (left, top, right, bottom) in pixels of the upright image, and its text."""

    box: tuple[float, float, float, float]
    text: str
    is_named: bool


def render_annotation(image_path: Path, labels: Sequence[FaceLabel]) -> bytes:
    """Return an upright JPEG of the image with `labels` drawn on it, and none of its metadata."""
    pixels, scale = read_rgb_image(image_path, max_side=_MAX_SIDE)
    image = Image.fromarray(pixels)
    if (factor := min(_MIN_IMAGE_WIDTH / image.width, _MAX_SIDE / image.height)) > 1:
        image = image.resize((round(factor * image.width), round(factor * image.height)))
        scale *= factor
    draw, line_width = ImageDraw.Draw(image), max(2, max(image.size) // 600)
    boxes = [[round(scale * value) for value in label.box] for label in labels]
    colors = [_NAMED_COLOR if label.is_named else _UNNAMED_COLOR for label in labels]
    for box, color in zip(boxes, colors, strict=True):
        draw.rectangle(box, outline=color, width=line_width)
    occupied = boxes.copy()
    for label, (left, top, _, bottom), color in zip(labels, boxes, colors, strict=True):
        text, side = _render_label(label.text), max(image.size)
        text_height = max(_MIN_LABEL_HEIGHT, side / 120, min((bottom - top) / 8, side / 40))
        factor = min(text_height / text.height, (image.width - 4 * line_width) / text.width)
        size = max(1, round(factor * text.width)), max(1, round(factor * text.height))
        padded_size = size[0] + 4 * line_width, size[1] + 4 * line_width
        label_box = _find_free_box((left, bottom), padded_size, image.size, occupied)
        occupied.append(label_box)
        draw.rectangle(label_box, fill="white", outline=color, width=line_width)
        corner = label_box[0] + 2 * line_width, label_box[1] + 2 * line_width
        image.paste(text.resize(size, Image.Resampling.LANCZOS), corner)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, comment=_MARKER)
    return buffer.getvalue()


def is_annotation(path: Path) -> bool:
    """Return whether `path` is a regular file that `render_annotation` produced."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARKER in file.read(64)


@lru_cache(maxsize=256)
def _render_label(text: str) -> Image.Image:
    # Matplotlib finds an installed font for each character, which Pillow doesn't.
    from mmcore.report.figures import render_text, use_report_style

    with use_report_style(text):
        return Image.open(io.BytesIO(render_text(text, font_size=9))).convert("RGB")


def _find_free_box(
    corner: tuple[int, int],
    size: tuple[int, int],
    image_size: tuple[int, int],
    occupied: Sequence[Sequence[int]],
) -> list[int]:
    """Return the box nearest to `corner` vertically that overlaps no `occupied` one."""
    (width, height), (image_width, image_height) = size, image_size
    left = max(0, min(corner[0], image_width - width))
    preferred_top = max(0, min(corner[1], image_height - height))
    neighbors = [box for box in occupied if box[0] < left + width and left < box[2]]
    candidates = [preferred_top, *(top for box in neighbors for top in (box[3], box[1] - height))]
    free_tops = [
        top
        for top in candidates
        if 0 <= top <= image_height - height
        and not any(box[1] < top + height and top < box[3] for box in neighbors)
    ]
    top = min(free_tops, key=lambda top: abs(top - preferred_top), default=preferred_top)
    return [left, top, left + width, top + height]
