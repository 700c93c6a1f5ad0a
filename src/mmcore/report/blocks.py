"""The content model of a report. Every string is plain text, never markup."""

import csv
import io
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cell: TypeAlias = str | float | None


@dataclass(frozen=True)
class Heading:
    """The title of a section."""

    text: str


@dataclass(frozen=True)
class Plot:
    """A figure, saved as ``<name>.png``. `draw` fills a page-wide figure `height` inches tall."""

    name: str
    caption: str
    draw: Callable[["Figure"], None]
    height: float = 2.8


@dataclass(frozen=True)
class Table:
    """A table, saved in full precision as ``<name>.csv``.

    Attributes
    ----------
    columns : mapping
        Each column's title, and the format of its numbers (".1%") or "" for text.
    rows : sequence of sequences
        None is a missing value.
    highlighted_row : int, optional
        The index of the row to set in bold.
    max_rows : int, optional
        The number of rows to display; all by default. With 0 only the CSV file is written.
    """

    name: str
    caption: str
    columns: Mapping[str, str]
    rows: Sequence[Sequence[Cell]]
    highlighted_row: int | None = None
    max_rows: int | None = None

    def format_rows(self) -> list[list[str]]:
        """Return the first `max_rows` rows as text."""
        return [
            [
                _format_cell(cell, format_spec)
                for cell, format_spec in zip(row, self.columns.values(), strict=True)
            ]
            for row in self.rows[: self.max_rows]
        ]

    def format_csv(self) -> str:
        """Return all rows as CSV, with text that looks like a formula escaped."""
        text = io.StringIO()
        csv.writer(text).writerows(
            map(_escape_csv_formula, row) for row in [self.columns, *self.rows]
        )
        return text.getvalue()

    def to_csv(self) -> bytes:
        """Return `format_csv` as the content of a file."""
        content = self.format_csv()
        # Without the byte order mark, spreadsheets read the file in a local code page.
        return content.encode("ascii" if content.isascii() else "utf-8-sig", "backslashreplace")


Block: TypeAlias = Heading | Plot | Table | str


@dataclass(frozen=True)
class Report:
    """A document whose bare strings are paragraphs, and the content of its results.json."""

    title: str
    subtitle: str
    blocks: Sequence[Block]
    results: Mapping[str, Any]


def escape_control_characters(text: str) -> str:
    """Escape control characters and surrogates, so that `text` prints literally on one line."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text
    )


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` followed by the singular or the plural noun."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def _format_cell(cell: Cell, format_spec: str) -> str:
    if cell is None:
        return "\N{EN DASH}"
    return escape_control_characters(cell) if isinstance(cell, str) else format(cell, format_spec)


def _escape_csv_formula(cell: Cell) -> Cell:
    if not isinstance(cell, str):
        return cell
    # Spreadsheets in East Asian locales also run the full-width forms, which NFKC maps to these.
    is_formula = unicodedata.normalize("NFKC", cell).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
