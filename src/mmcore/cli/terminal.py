"""Terminal output. User-supplied text is never interpreted as markup or control codes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from mmcore._progress import ProgressCallback
from mmcore.report.blocks import Table, escape_control_characters

_UNLIMITED_WIDTH = 100_000


def print_line(text: str) -> None:
    """Print one line to standard output."""
    print(escape_control_characters(text))


def print_diagnostic(severity: str, message: object) -> None:
    """Print an error, a warning or a note as one line to standard error."""
    print(f"{severity}: {escape_control_characters(str(message))}", file=sys.stderr)


def print_table(table: Table) -> None:
    """Print `table` to standard output."""
    rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, format_spec in table.columns.items():
        rich_table.add_column(title, justify="right" if format_spec else "left", overflow="fold")
    for index, row in enumerate(table.format_rows()):
        rich_table.add_row(*row, style="bold" if index == table.highlighted_row else None)
    console = Console(markup=False, emoji=False, highlight=False)
    if sys.stdout.isatty():
        console.print(rich_table)
        return
    # In a file or a pipe, each row stays on one line and is not padded.
    for segments in console.render_lines(
        rich_table, console.options.update_width(_UNLIMITED_WIDTH), pad=False
    ):
        print("".join(segment.text for segment in segments).rstrip())


def print_csv(table: Table) -> None:
    """Print `table` to standard output as CSV in UTF-8."""
    if sys.stdout.isatty():
        for line in table.format_csv().split("\r\n")[:-1]:
            print_line(line)
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(table.format_csv().encode(errors="backslashreplace"))


def format_error(error: Exception) -> str:
    """Return the message of `error`, which starts with its file name if it has one."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ImportError | MemoryError | OSError | ValueError):
        return str(error) or "out of memory"
    return repr(error)


@contextmanager
def show_progress(title: str) -> Iterator[ProgressCallback]:
    """Show a progress bar if standard error is a terminal, and yield its progress callback."""
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_terminal:  # In older Rich, even a disabled Progress prints an empty line.
        yield lambda completed, total: None
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
