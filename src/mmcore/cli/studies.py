"""Subcommands that run an evaluation or a study and write its report."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmcore.cli.options import (
    BackgroundOption,
    FaceEncoderOption,
    OutputDirectoryOption,
    RecipeName,
    RecipeOption,
    TrainDirectoryArgument,
    VoiceEncoderOption,
)
from mmcore.cli.terminal import print_line, print_table, show_progress
from mmcore.report.blocks import Report, Table


def evaluate_demo_corpus(output_directory: OutputDirectoryOption = Path("mmcore-demo")) -> None:
    """Generate a small synthetic corpus and evaluate it."""
    _check_report_output(output_directory)
    from mmcore.datasets.demo import write_demo_corpus
    from mmcore.report.evaluation import build_evaluation_report
    from mmcore.studies.evaluation import evaluate_recipe

    # Relative paths make trials.csv name the copies in the output directory.
    with (
        tempfile.TemporaryDirectory() as root,
        chdir(root),
        show_progress("Evaluating") as progress,
    ):
        corpus_root = Path("synthetic-corpus")
        write_demo_corpus(corpus_root)
        evaluation = evaluate_recipe(
            corpus_root / "train",
            corpus_root / "test",
            background=corpus_root / "background",
            progress=progress,
        )
        corpus_files = {path.as_posix(): path.read_bytes() for path in corpus_root.rglob("*.*")}
    provenance = (
        "The corpus is synthetic: generated vowels and drawn faces, of no real person. The "
        "calibration is for real people, so the probabilities here are unreliable."
    )
    report = build_evaluation_report(evaluation, provenance)
    report = replace(report, results={"synthetic": True, **report.results})
    _write_and_print_report(report, output_directory, corpus_files)


def evaluate_corpus(
    train_directory: TrainDirectoryArgument,
    test_directory: Annotated[
        Path, Argument(metavar="TEST", help="The corpus directory of the probes.")
    ],
    recipe: RecipeOption = RecipeName.robust,
    voice_encoder: VoiceEncoderOption = None,
    face_encoder: FaceEncoderOption = None,
    background_path: BackgroundOption = None,
    output_directory: OutputDirectoryOption = Path("mmcore-report"),
) -> None:
    """Enroll TRAIN, identify the probes in TEST, and write a report."""
    _check_report_output(output_directory, train_directory, test_directory, background_path)
    with show_progress("Evaluating") as progress:
        from mmcore.studies.evaluation import evaluate_recipe

        evaluation = evaluate_recipe(
            train_directory,
            test_directory,
            recipe=recipe.value,
            voice_encoder=voice_encoder,
            face_encoder=face_encoder,
            background=background_path,
            progress=progress,
        )
    from mmcore.report.evaluation import build_evaluation_report

    provenance = f"Trained on {train_directory} and tested on {test_directory}."
    _write_and_print_report(build_evaluation_report(evaluation, provenance), output_directory)


def report_synthetic_study(
    output_directory: OutputDirectoryOption = Path("mmcore-synthetic"),
) -> None:
    """Compare training and decoding methods on 2-D data with known noise."""
    _check_report_output(output_directory)
    from mmcore.report.synthetic import build_synthetic_report
    from mmcore.studies.synthetic import run_synthetic_study

    with show_progress("Fitting") as progress:
        study = run_synthetic_study(progress=progress)
    _write_and_print_report(build_synthetic_report(study), output_directory)


def report_speaker_study(
    input_directory: Annotated[
        Path, Argument(metavar="TRAIN|MAT_ROOT", help="Clean speech, or the toolbox's MAT files.")
    ],
    test_directory: Annotated[
        Path | None, Argument(metavar="TEST", help="Clean speech to test on.")
    ] = None,
    noise_directory: Annotated[
        Path | None, Option("--noise", metavar="DIR", help="Noise recordings to add.")
    ] = None,
    train_conditions: Annotated[
        list[str] | None,
        Option("--train", metavar="CONDITION", help="clean, 9dB, m6dB, ... or multi. Repeatable."),
    ] = None,
    test_conditions: Annotated[
        list[str] | None,
        Option("--test", metavar="CONDITION", help="clean, 9dB, m6dB, ... Repeatable."),
    ] = None,
    speakers: Annotated[
        list[str] | None, Option("--speaker", metavar="NAME", help="Only this speaker. Repeatable.")
    ] = None,
    n_components: Annotated[int, Option("--components", min=1, help="Gaussians per speaker.")] = 16,
    n_iterations: Annotated[int, Option("--updates", min=1, help="EM iterations per fit.")] = 30,
    frame_fraction: Annotated[
        float,
        Option(
            "--frame-share",
            metavar="FRACTION",
            help="The fraction of each utterance's frames to use, highest energy first.",
        ),
    ] = 0.6,
    output_directory: OutputDirectoryOption = Path("mmcore-speakers"),
) -> None:
    """Identify speakers in noise, with and without uncertainty."""
    if (test_directory is None) != (noise_directory is None):
        raise ValueError("expected either TRAIN TEST --noise DIR, or one directory of MAT files")
    if not 0 < frame_fraction <= 1:
        raise ValueError(f"--frame-share must be above 0 and at most 1, not {frame_fraction}")
    _check_report_output(output_directory, input_directory, test_directory)
    from mmcore.datasets.noisy_speech import NoisySpeechCorpus, ToolboxFeatureCorpus
    from mmcore.report.speakers import build_speaker_report
    from mmcore.studies.speakers import run_speaker_study

    with show_progress("Studying") as progress:
        study = run_speaker_study(
            NoisySpeechCorpus(input_directory, test_directory, noise_directory)
            if test_directory and noise_directory
            else ToolboxFeatureCorpus(input_directory),
            train=train_conditions,
            test=test_conditions,
            speakers=speakers,
            n_components=n_components,
            n_iterations=n_iterations,
            frame_fraction=frame_fraction,
            progress=progress,
        )
    _write_and_print_report(build_speaker_report(study), output_directory)


def _check_report_output(output_directory: Path, *corpus_directories: Path | None) -> None:
    """Raise unless `output_directory` is outside every corpus and can take a report."""
    from mmcore.report.output import check_output_directory

    # Path.resolve raises RuntimeError on a symlink loop before Python 3.13; realpath doesn't.
    resolved_output = Path(os.path.realpath(output_directory))
    for corpus_directory in filter(None, corpus_directories):
        if resolved_output.is_relative_to(os.path.realpath(corpus_directory)):
            raise ValueError(
                f"{output_directory}: inside the corpus {corpus_directory}, the report's figures "
                "would be read as faces; choose another directory with --out"
            )
    check_output_directory(output_directory)


def _write_and_print_report(
    report: Report, output_directory: Path, extra_files: Mapping[str, bytes] | None = None
) -> None:
    """Write `report`, then print its subtitle, its first table and the path of its PDF."""
    from mmcore.report.output import PDF_FILENAME, write_report

    with show_progress("Rendering the report"):
        write_report(report, output_directory, extra_files)
    print_line(report.subtitle)
    print_table(next(block for block in report.blocks if isinstance(block, Table)))
    print_line(f"Report: {output_directory / PDF_FILENAME}")
