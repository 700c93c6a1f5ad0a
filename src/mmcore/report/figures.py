"""The Matplotlib style, font fallback and PNG rendering of all figures."""

import io
import warnings
from contextlib import AbstractContextManager
from functools import cache

import matplotlib.style
from matplotlib import cycler, font_manager  # type: ignore[attr-defined]
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmcore.report.blocks import Plot, escape_control_characters

FIGURE_WIDTH = 6.7  # inches between the margins of the page
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1F2933", "#66707A", "#DDE1E6"
TEXT_PIXELS_PER_POINT = 8

_DEFAULT_FONT_FAMILY = "DejaVu Sans"

_RC_PARAMS = {
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED_COLOR,
    "axes.grid": True,
    "axes.labelcolor": TEXT_COLOR,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "font.size": 8,
    "grid.color": GRID_COLOR,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4,
    "savefig.dpi": 200,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,
    "xtick.color": MUTED_COLOR,
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.color": MUTED_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
}


def use_report_style(text: str) -> AbstractContextManager[None]:
    """Return a context with the report style and installed fonts that cover `text`."""
    families = {_find_font_family(character) for character in set(escape_control_characters(text))}
    if None in families:
        warnings.warn(
            "no installed font has every character in the names, so figures show code points "
            "for some; install a font for their script, such as Noto",
            stacklevel=2,
        )
    fonts = [
        _DEFAULT_FONT_FAMILY,
        *sorted(family for family in families if family and family != _DEFAULT_FONT_FAMILY),
    ]
    return matplotlib.style.context(["default", {**_RC_PARAMS, "font.family": fonts}])


def format_label(name: str, max_length: int = 20) -> str:
    """Shorten `name` to `max_length`, with code points for characters that no font has."""
    text = "".join(
        char if _find_font_family(char) else f"[{ord(char):04X}]"
        for char in escape_control_characters(name)
    )
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}\N{HORIZONTAL ELLIPSIS}{text[1 - max_length // 2 :]}"


def add_legend_above(axes: Axes) -> None:
    """Add a one-row legend above `axes`, where it hides no data."""
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.02), ncols=6, borderaxespad=0, borderpad=0)


def render_plot(plot: Plot) -> bytes:
    """Render `plot` as a PNG file."""
    figure = Figure(figsize=(FIGURE_WIDTH, plot.height), layout="constrained")
    plot.draw(figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 2})
    return buffer.getvalue()


def render_text(text: str, font_size: float) -> bytes:
    """Render one line of text as a tightly cropped PNG file, at `TEXT_PIXELS_PER_POINT`."""
    figure = Figure(figsize=(0.01, 0.01))  # The tight box extends it.
    figure.text(0, 0, format_label(text, max_length=40), size=font_size)
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format="png", dpi=TEXT_PIXELS_PER_POINT * 72, bbox_inches="tight", pad_inches=0
    )
    return buffer.getvalue()


@cache
def _find_font_family(character: str) -> str | None:
    """Return an installed font family that has a glyph for `character`, or None."""
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda f: (f.name != _DEFAULT_FONT_FAMILY, f.name)
    )
    for font in fonts:
        is_regular = (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
        if is_regular and font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None
