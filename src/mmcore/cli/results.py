"""Identification results as text, JSON and CSV."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mmcore.cli.terminal import print_csv, print_diagnostic, print_line, print_table
from mmcore.report import decisions
from mmcore.report.blocks import Cell, Table

if TYPE_CHECKING:
    from mmcore.recognizer.results import Box, Identification

MAX_PRINTED_RANKS = 5
_CSV_COLUMNS = (
    "file",
    "face",
    "status",
    "name",
    "probability",
    "left",
    "top",
    "right",
    "bottom",
    "error",
)


class FileResult(NamedTuple):
    """The decision for a file or for one of its faces, or else the cause of a failure.

    `face_number` counts a photograph's faces from 1, largest first.
    """

    file: str
    decision: "Identification | None"
    face_number: int | None = None
    box: "Box | None" = None
    error: str | None = None

    @property
    def status(self) -> str:
        """One of the statuses of `report.decisions`."""
        return decisions.get_status(self.decision) if self.decision else decisions.ERROR


def serialize_decision(decision: "Identification", max_ranks: int | None = None) -> dict[str, Any]:
    """Return the fields of `decision` and its status, as JSON types."""
    ranking = [{"name": name, "probability": value} for name, value in decision.ranking[:max_ranks]]
    return {**vars(decision), "ranking": ranking, "status": decisions.get_status(decision)}


def print_decision(decision: "Identification") -> None:
    """Print one probe's decision and its top ranks."""
    print_line(decisions.format_decision(decision))
    if not decision.ranking:
        return
    rows = [
        (decisions.format_subject(name), value)
        for name, value in decision.ranking[:MAX_PRINTED_RANKS]
    ]
    print_table(Table("ranking", "", {"Person": "", "Probability": ".1%"}, rows))
    if decision.no_speech:
        print_diagnostic("warning", "no speech was found, so the face alone decided")
    if decision.no_face:
        print_diagnostic("warning", "no face was found, so the voice alone decided")
    if note := describe_candidate(decision):
        print_diagnostic("note", note)
    if decision.conflict:
        print_diagnostic(
            "note",
            "the probe shows more than one subject; --each gives a result for each file and face, "
            "and mmcore segment for each speaker",
        )


def print_results_as_table(results: Sequence[FileResult]) -> None:
    """Print one row for each result. The note is an error's cause or a possible subject."""
    rows: list[list[Cell]] = []
    for file, decision, face_number, _, error in results:
        if decision is None:
            rows.append([file, "", decisions.ERROR, "", error])
            continue
        text, probability = decisions.format_outcome(decision), decisions.get_probability(decision)
        note = describe_candidate(decision)
        rows.append(
            [file, face_number or "", text, "" if probability is None else probability, note]
        )
    columns = {"File": "", "Face": "d", "Result": "", "Probability": ".1%", "Note": ""}
    print_table(Table("results", "", columns, rows))


def describe_candidate(decision: "Identification") -> str:
    """Describe a subject who is more probable than an out-of-set one but not named, if any."""
    if decisions.get_status(decision) != decisions.UNKNOWN or not decision.ranking:
        return ""
    name, probability = decision.ranking[0]
    if probability <= decision.probability:
        return ""
    return f"too uncertain to name {decisions.format_subject(name)} ({probability:.1%})"


def print_results_as_csv(results: Sequence[FileResult]) -> None:
    """Print one row for each result. Only an identified one has a name."""
    rows = [
        [
            result.file,
            result.face_number,
            result.status,
            result.decision.name if result.decision else None,
            decisions.get_probability(result.decision) if result.decision else None,
            *(map(round, result.box) if result.box else [None] * 4),
            result.error,
        ]
        for result in results
    ]
    print_csv(Table("results", "", dict.fromkeys(_CSV_COLUMNS, ""), rows))


def print_results_as_json(results: Sequence[FileResult]) -> None:
    """Print a list of objects that all have the same keys, one on each line."""
    from mmcore.recognizer.results import Identification

    no_decision = Identification(None, 0.0, (), no_speech=False)
    objects = (
        {
            "file": result.file,
            "face": result.face_number,
            **serialize_decision(result.decision or no_decision, MAX_PRINTED_RANKS),
            "status": result.status,
            "box": result.box,
            "error": result.error,
        }
        for result in results
    )
    print("[" + ",\n ".join(map(json.dumps, objects)) + "]")
