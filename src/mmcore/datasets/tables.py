"""Delimited text tables, as spreadsheets and scripts save them."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmcore._types import Floats

DELIMITERS = "\t;,| "  # by precedence, since a later one is more often part of a value
MISSING_VALUES = frozenset(["", "-", "--", "?", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"])
SAMPLE_LINES = 200

# By decimal separator. Digits may be grouped by the other separator, a space or an apostrophe.
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+)(?:[{decimal}]\d*)?"
        rf"|[{decimal}]\d+)(?:[eE][+-]?\d+)?|[+-]?(?i:inf|infinity)",
        re.ASCII,
    )
    for decimal, group in (".,", ",.")
}
# A number with a currency, a unit, a bound or parentheses. It is refused, and not taken for text.
_DECORATED_NUMBER = re.compile(r"[^\w]{0,3}\d[\d.,' ]*(?:[eE][+-]?\d+)?(?:[^\w]{1,2}[^\d]{0,8})?")
_DOTTED_DATE = re.compile(r"\d{1,4}\. ?\d{1,2}\. ?\d{1,4}\.?")


@dataclass(frozen=True)
class TextTable:
    """A header and rows of cells, all as text."""

    path: Path
    names: list[str]
    rows: list[list[str]]
    line_numbers: list[int]
    delimiter: str

    def describe_cell(self, row: int, column: int) -> str:
        """Return the location and the text of a cell, for an error message."""
        location = f"{self.path}, line {self.line_numbers[row]}"
        return f"{location}: {self.rows[row][column]!r} in column {self.names[column]!r}"

    def is_numeric(self, column: int) -> bool:
        """Return whether at least half of the column's values look like numbers."""
        cells = (_normalize_cell(row[column]) for row in self.rows)
        flags = [_looks_numeric(cell) for cell in cells if cell.lower() not in MISSING_VALUES]
        return bool(flags) and 2 * sum(flags) >= len(flags)

    def parse_numbers(self, columns: Sequence[int], decimal: str | None = None) -> Floats:
        """Return the columns as numbers, (n_rows, len(columns)), with NaN for missing values.

        `decimal` is "." or ",". By default the cells must determine it.
        """
        cells = [_normalize_cell(row[column]) for row in self.rows for column in columns]

        def describe(index: int) -> str:
            return self.describe_cell(index // len(columns), columns[index % len(columns)])

        if decimal is None:
            decimal, ambiguous_index = _infer_decimal_separator(cells, self.delimiter)
            if ambiguous_index is not None:
                raise ValueError(
                    f"{describe(ambiguous_index)} may have a decimal or a thousands separator: "
                    "pass --decimal . or --decimal ,"
                )
        pattern, values = _NUMBER_PATTERNS[decimal], []
        group_separators = {"," if decimal == "." else ".", " ", "'", "\u2019"}
        translation = str.maketrans({decimal: ".", **dict.fromkeys(group_separators)})
        for index, cell in enumerate(cells):
            if pattern.fullmatch(cell):
                values.append(float(cell.translate(translation)))
            elif cell.lower() in MISSING_VALUES:
                values.append(math.nan)
            else:
                raise ValueError(
                    f"{describe(index)} is not a plain number with the decimal separator "
                    f"{decimal!r}: correct or empty the cell, or leave it out with --columns"
                )
        return np.array(values).reshape(len(self.rows), len(columns))


def read_table(path: Path, encoding: str = "utf-8") -> TextTable:
    """Read a table with a header. Titles above it, comments and empty rows are skipped."""
    try:
        text = path.read_bytes().decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"--encoding {encoding!r} is not a known text encoding") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{path}: not {encoding} text. Save it as CSV UTF-8, or pass --encoding, such as "
            "cp1252 for Windows or utf-16 for Unicode Text"
        )
    lines = io.StringIO(text.removesuffix("\x1a"), newline="").readlines()
    delimiter = _infer_delimiter(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, line_number = [], 1
    try:
        for cells in reader:
            if any(cell.strip().strip("-") for cell in cells):  # neither empty nor a rule
                records.append((line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line_number}: {error}; is a quote not closed?") from None
    header_index = _find_header(path, records)
    names = [_normalize_cell(name) for name in records[header_index][1]]
    if names[0].startswith("# "):  # as numpy.savetxt writes it
        names[0] = names[0][2:]
    if delimiter == " " and names[0] == "#":
        del names[0]
    n_named = max(index for index, name in enumerate(names) if name) + 1
    body = [record for record in records[header_index + 1 :] if not _is_comment(record[1])]
    width = max([n_named, *(len(names) for _, cells in body if any(cells[n_named:]))])
    for line_number, cells in body:
        if len(cells) < n_named or any(map(str.strip, cells[width:])):
            raise ValueError(
                f"{path}, line {line_number}: it has {len(cells)} fields, but the header on line "
                f"{records[header_index][0]} has {len(names)}, separated by {delimiter!r}"
            )
        if cells[0].strip(" :").lower() in ("total", "totals", "grand total", "subtotal", "sum"):
            raise ValueError(
                f"{path}, line {line_number}: {cells[0]!r} is a summary row: delete it"
            )
    if not body:
        raise ValueError(f"{path}: it has a header but no rows")
    rows = [(cells + [""] * (width - len(cells)))[:width] for _, cells in body]
    return TextTable(path, names[:width], rows, [number for number, _ in body], delimiter)


def _normalize_cell(cell: str) -> str:
    """Strip spaces, and replace typographic spaces and minus signs."""
    if not cell.isascii():
        cell = re.sub(r"\s", " ", unicodedata.normalize("NFC", cell))
        cell = cell.translate({0x2212: "-", 0x2013: "-", 0x2014: "-", 0x200B: None, 0xFEFF: None})
    return cell.strip()


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not any(map(_looks_numeric, cells[1:]))


def _looks_numeric(cell: str) -> bool:
    is_decorated = _DECORATED_NUMBER.fullmatch(cell) and not _DOTTED_DATE.fullmatch(cell)
    return bool(is_decorated or _NUMBER_PATTERNS["."].fullmatch(cell))


def _infer_delimiter(lines: list[str]) -> str:
    """Return the first delimiter that splits the header and most rows into equally many fields."""
    sample = [line for line in lines[:SAMPLE_LINES] + lines[SAMPLE_LINES:][-20:] if line.strip()]
    for delimiter in DELIMITERS:
        try:
            records = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        widths = Counter(len(cells) for cells in records if not _is_comment(cells or [""]))
        if 2 * widths[1] >= widths.total():
            continue
        # With one column, a decimal comma splits every row but the header.
        is_split_number = all(_NUMBER_PATTERNS[","].fullmatch(line.strip()) for line in sample[1:])
        if delimiter == "," and len(records[0]) == 1 and is_split_number:
            break
        return delimiter
    return "\t"


def _find_header(path: Path, records: list[tuple[int, list[str]]]) -> int:
    """Return the index of the fullest record of text before the rows of numbers begin."""
    sample = [cells for _, cells in records[: 5 * SAMPLE_LINES]]
    counts = [sum(_looks_numeric(_normalize_cell(cell)) for cell in cells) for cells in sample]
    if not any(counts):
        raise ValueError(f"{path}: it has no rows of numbers")
    labels = [cell for cell in sample[0] if cell]
    if len(labels) > 1 and labels == list(map(str, range(len(labels)))):
        return 0  # the default column labels of pandas
    is_data = 2 * np.array(counts) > np.median([count for count in counts if count])
    begins_data = is_data & np.append(is_data[1:], True)  # a title may have numbers too
    first_row = int((begins_data if begins_data.any() else is_data).argmax())
    width = len(sample[first_row])

    def rank_candidate(index: int) -> tuple[int, int]:
        name_count = sum(bool(cell.strip()) for cell in sample[index])
        # Of equally full records, the last comment or title is the header, but not a row of units.
        prefers_last = width == 1 or sample[index][0].startswith("#")
        return -abs(name_count - width), index if prefers_last else 2 * first_row - index

    if not (candidates := np.flatnonzero(~is_data[:first_row]).tolist()):
        raise ValueError(
            f"{path}, line {records[0][0]}: a header of column names is required above the numbers"
        )
    return int(max(candidates, key=rank_candidate))


def _infer_decimal_separator(cells: list[str], delimiter: str) -> tuple[str, int | None]:
    """Return the separator that most cells require, and the index of a cell if none decides."""
    votes, ambiguous_index = Counter[str](), None
    for index, cell in enumerate(cells):
        if "," not in cell and "." not in cell:
            continue
        valid = [name for name, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]
        if len(valid) == 1:
            votes[valid[0]] += 1
            if votes.total() > SAMPLE_LINES:
                break
        elif valid and ambiguous_index is None and ("," in cell or delimiter == ";"):
            ambiguous_index = index
    return (votes.most_common(1)[0][0], None) if votes else (".", ambiguous_index)
