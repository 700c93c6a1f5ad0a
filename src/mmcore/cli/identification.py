"""Subcommands that query a recognizer: identify, verify and segment."""

import json
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mmcore.cli import results
from mmcore.cli.options import JsonOption, ModelPathArgument, OutOfSetPriorOption, SubjectArgument
from mmcore.cli.terminal import print_diagnostic, print_line, print_table, show_progress
from mmcore.report import decisions
from mmcore.report.blocks import Table, format_count

if TYPE_CHECKING:
    from mmcore.recognizer.recognizer import Recognizer
    from mmcore.recognizer.results import SegmentIdentification

_INTERRUPT_STATUS = 130


def identify_media(
    model_path: ModelPathArgument,
    media_paths: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="The files of one probe, or directories.", readable=False),
    ],
    is_batch: Annotated[
        bool, Option("--each", help="Give one result for each file and face, as for a directory.")
    ] = False,
    out_of_set_prior: OutOfSetPriorOption = 0.5,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    annotation_directory: Annotated[
        Path | None,
        Option("--annotate", metavar="DIR", help="Write photographs with names. Implies --each."),
    ] = None,
    process_count: Annotated[
        int | None,
        Option("--jobs", min=1, metavar="N", help="The processes of a batch. Default: all cores."),
    ] = None,
) -> None:
    """Identify the people in recordings, photographs and videos."""
    if as_json and as_csv:
        raise typer.BadParameter("--json and --csv exclude each other")
    from mmcore.cli.inputs import group_media_paths

    recognizer = _load_query_model(model_path)
    if not (is_batch or annotation_directory or any(path.is_dir() for path in media_paths)):
        decision = recognizer.identify(
            **group_media_paths(media_paths), stranger_prior=out_of_set_prior
        )
        if as_json:
            print(json.dumps(results.serialize_decision(decision)))
        elif as_csv:
            files = "; ".join(map(str, media_paths))
            results.print_results_as_csv([results.FileResult(files, decision)])
        else:
            results.print_decision(decision)
        return
    from mmcore.cli import batch
    from mmcore.cli.annotation import plan_annotations

    paths = batch.expand_directories(media_paths)
    annotation_paths: dict[Path, Path] = {}
    if annotation_directory:
        paths, annotation_paths = plan_annotations(paths, media_paths, annotation_directory)
    identifier = batch.FileIdentifier(model_path, out_of_set_prior, recognizer)
    rows, is_interrupted = batch.identify_files(identifier, paths, annotation_paths, process_count)
    if as_json:
        results.print_results_as_json(rows)
    elif as_csv:
        results.print_results_as_csv(rows)
    else:
        results.print_results_as_table(rows)
    file_count = format_count(len(paths), "file")
    if is_interrupted:
        print_diagnostic(
            "error", f"interrupted after {len({r.file for r in rows}):,} of {file_count}"
        )
        raise typer.Exit(_INTERRUPT_STATUS)
    if failures := [row for row in rows if row.error]:
        first = f"{failures[0].file}: {failures[0].error}"
        print_diagnostic("error", f"{len(failures):,} of {file_count} failed, first {first}")
        raise typer.Exit(1)


def verify_claim(
    model_path: ModelPathArgument,
    name: SubjectArgument,
    media_paths: Annotated[list[Path], Argument(metavar="FILE...", help="The files of one probe.")],
    threshold: Annotated[
        float,
        Option(metavar="LLR", help="Accept above this log-likelihood ratio. 4.6 is 100 to 1."),
    ] = 0.0,
    as_json: JsonOption = False,
) -> None:
    """Test the claim that some files are of the subject NAME."""
    from mmcore.cli.inputs import group_media_paths

    llr = _load_query_model(model_path).verify(name, **group_media_paths(media_paths))
    if as_json:
        print(json.dumps({"name": name, "llr": llr, "accepted": llr > threshold}))
    else:
        outcome = "accepted" if llr > threshold else "rejected"
        print_line(f"{outcome}: {decisions.format_subject(name)} (log-likelihood ratio {llr:.2f})")


def segment_recording(
    model_path: ModelPathArgument,
    media_path: Annotated[Path, Argument(metavar="FILE", help="A recording or a video.")],
    as_rttm: Annotated[bool, Option("--rttm", help="Print RTTM.")] = False,
    as_json: JsonOption = False,
    out_of_set_prior: OutOfSetPriorOption = 0.5,
) -> None:
    """Say who speaks when."""
    if as_json and as_rttm:
        raise typer.BadParameter("--json and --rttm exclude each other")
    from mmcore.cli.inputs import group_media_paths

    if "image" in group_media_paths([media_path]):
        raise ValueError(f"{media_path}: expected a recording or a video, got an image")
    recognizer = _load_query_model(model_path)
    with show_progress("Segmenting"):
        segments = recognizer.identify_segments(media_path, stranger_prior=out_of_set_prior)
    if as_json:
        print(
            json.dumps([results.serialize_decision(s, results.MAX_PRINTED_RANKS) for s in segments])
        )
    elif as_rttm:
        for segment in segments:
            print_line(_format_rttm_line(media_path.stem, segment))
    elif segments:
        columns = {
            "Start": ".2f",
            "End": ".2f",
            "Speaker": "d",
            "Result": "",
            "Probability": ".1%",
            "Note": "",
        }
        rows = [
            (
                s.start,
                s.end,
                s.speaker_index + 1,
                decisions.format_outcome(s),
                s.probability,
                results.describe_candidate(s),
            )
            for s in segments
        ]
        print_table(Table("segments", "", columns, rows))
    else:
        print_line(decisions.NO_SPEECH)


def _load_query_model(model_path: Path) -> "Recognizer":
    """Load a recognizer, and warn if its calibration makes its answers cautious."""
    from mmcore.cli.inputs import load_recognizer

    recognizer = load_recognizer(model_path)
    if recognizer.calibration_warning_:
        warnings.warn(recognizer.calibration_warning_, stacklevel=1)
    return recognizer


def _format_rttm_line(recording_id: str, segment: "SegmentIdentification") -> str:
    """Return a SPEAKER line, whose fields hold no whitespace."""
    speaker = f"<unknown-{segment.speaker_index + 1}>"
    if segment.name is not None:
        speaker = decisions.format_subject(segment.name)
    recording_id, speaker = (re.sub(r"\s", "_", text) for text in (recording_id, speaker))
    return (
        f"SPEAKER {recording_id} 1 {segment.start:.3f} {segment.end - segment.start:.3f} "
        f"<NA> <NA> {speaker} {segment.probability:.3f} <NA>"
    )
