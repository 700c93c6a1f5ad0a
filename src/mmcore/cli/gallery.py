"""Subcommands that write, edit or describe a model file."""

import json
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mmcore.cli.options import (
    BackgroundOption,
    FaceEncoderOption,
    JsonOption,
    ModelPathArgument,
    RecipeName,
    RecipeOption,
    SubjectArgument,
    TrainDirectoryArgument,
    VoiceEncoderOption,
)
from mmcore.cli.terminal import print_line, print_table, show_progress
from mmcore.report.blocks import Table, format_count
from mmcore.report.decisions import format_subject

if TYPE_CHECKING:
    from mmcore.datasets.corpus import Corpus
    from mmcore.recognizer.recognizer import Recognizer


def enroll_subjects(
    train_directory: TrainDirectoryArgument,
    model_path: Annotated[Path, Option("--out", metavar="FILE", help="The model file to write.")],
    recipe: RecipeOption = RecipeName.robust,
    voice_encoder: VoiceEncoderOption = None,
    face_encoder: FaceEncoderOption = None,
    background_path: BackgroundOption = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace a model even if subjects or added files are lost."),
    ] = False,
) -> None:
    """Enroll the subjects in TRAIN, and save them in a model file."""
    from mmcore.datasets.corpus import read_corpus
    from mmcore.recognizer.recognizer import Recognizer
    from mmcore.serialization.models import lock_model, save

    previous_model = _load_previous_model(model_path)
    corpus = read_corpus(train_directory)
    if not overwrite:
        _check_samples_kept(previous_model, corpus, model_path)
    recognizer = Recognizer(recipe.value, voice_encoder=voice_encoder, face_encoder=face_encoder)
    with show_progress("Enrolling") as progress:
        recognizer.fit(corpus, background=background_path, progress=progress)
    with lock_model(model_path):
        if not overwrite:  # Another process may have added a subject meanwhile.
            previous_model = _load_previous_model(model_path)
            _check_samples_kept(previous_model, corpus, model_path)
            _warn_about_fewer_samples(previous_model, recognizer)
        save(recognizer, model_path)
    _print_file_counts(recognizer, corpus)
    print_line(f"Enrolled {_format_gallery_size(recognizer)} in {model_path}")


def add_subject(
    model_path: ModelPathArgument,
    name: SubjectArgument,
    media_paths: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="Files of that subject, or directories of them."),
    ],
    session: Annotated[
        str | None,
        Option(metavar="NAME", help="The files' session. Default: their subdirectory, if any."),
    ] = None,
) -> None:
    """Enroll a new subject, or add files to an enrolled one."""
    from mmcore.cli.inputs import check_recognizer
    from mmcore.datasets.corpus import read_subject_files
    from mmcore.datasets.records import Sample
    from mmcore.serialization.models import edit_model

    corpus = read_subject_files(name, media_paths)
    samples = [Sample(audio=r.source, sitting=session or r.session) for r in corpus.recordings]
    samples += [Sample(image=r.source, sitting=session or r.session) for r in corpus.images]
    samples += [Sample(video=r.source, sitting=session or r.session) for r in corpus.videos]
    with show_progress("Enrolling") as progress, edit_model(model_path) as model:
        recognizer = check_recognizer(model, model_path)
        previous_count = len(recognizer.people_)
        recognizer.add_subject(corpus.subjects[0], samples, progress=progress)
    _print_file_counts(recognizer, corpus)
    action = "Added" if len(recognizer.people_) > previous_count else "Updated"
    print_line(
        f"{action} {format_subject(name)}; {model_path} has {_format_gallery_size(recognizer)}"
    )


def remove_subject(model_path: ModelPathArgument, name: SubjectArgument) -> None:
    """Remove a subject, and their data, from a model file."""
    from mmcore.cli.inputs import check_recognizer
    from mmcore.serialization.models import edit_model

    with edit_model(model_path, check_encoders=False) as model:
        recognizer = check_recognizer(model, model_path).remove_subject(name)
    print_line(
        f"Removed {format_subject(name)}; {model_path} has {_format_gallery_size(recognizer)}"
    )


def list_subjects(model_path: ModelPathArgument, as_json: JsonOption = False) -> None:
    """List the subjects of a model file, with their sample counts."""
    from mmcore.cli.inputs import load_recognizer

    recognizer = load_recognizer(model_path, check_encoders=False)
    summaries = recognizer.describe_subjects()
    if as_json:
        print(json.dumps([{"name": name, **each._asdict()} for name, each in summaries.items()]))
        return
    columns = {"Person": "", "Voice samples": ",d", "Face samples": ",d", "Sessions": ",d"}
    rows = [(format_subject(name), *summary) for name, summary in summaries.items()]
    print_table(Table("subjects", "", columns, rows))
    print_line(f"{_format_gallery_size(recognizer)}, enrolled with the {recognizer.recipe} recipe")


def train_background(
    corpus_directories: Annotated[
        list[Path],
        Argument(metavar="CORPUS...", help="Subjects who won't be enrolled: a corpus per device."),
    ],
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="The background to write.")],
    recipe: RecipeOption = RecipeName.robust,
    voice_encoder: VoiceEncoderOption = None,
    face_encoder: FaceEncoderOption = None,
) -> None:
    """Train a background on your own population, for --background."""
    from mmcore.datasets.corpus import read_corpus
    from mmcore.recognizer.background import Background
    from mmcore.recognizer.recognizer import Recognizer
    from mmcore.serialization.models import save

    if not isinstance(_load_previous_model(output_path), Background | None):
        raise FileExistsError(f"{output_path}: not a background, so it won't be replaced")
    corpora = [read_corpus(directory) for directory in corpus_directories]
    recognizer = Recognizer(recipe.value, voice_encoder=voice_encoder, face_encoder=face_encoder)
    with show_progress("Training") as progress:
        background = recognizer.train_background(*corpora, progress=progress)
    for modality, part in (("voice", background.voice), ("face", background.face)):
        if part and part.warning:
            warnings.warn(f"{modality}: {part.warning}", stacklevel=1)
    save(background, output_path)
    subject_count = format_count(
        sum(len(corpus.subjects) for corpus in corpora), "person", "people"
    )
    print_line(f"Trained a background on {subject_count} in {output_path}")


def _load_previous_model(path: Path) -> object:
    """Return the model at `path`, or None. Raise if `path` is not writable or is another file."""
    from mmcore.serialization.archive import check_output_path
    from mmcore.serialization.models import load

    check_output_path(path)
    try:
        return load(path, check_encoders=False) if path.exists() and path.stat().st_size else None
    except ValueError as error:
        raise FileExistsError(f"{error}, so it won't be replaced") from error


def _check_samples_kept(previous_model: object, corpus: "Corpus", path: Path) -> None:
    """Raise FileExistsError if `corpus` lacks a subject or an added file of `previous_model`."""
    from mmcore.datasets.files import format_listing
    from mmcore.recognizer.inputs import list_records
    from mmcore.recognizer.recognizer import Recognizer

    if isinstance(previous_model, Recognizer):
        if lost_subjects := sorted(set(previous_model.people_) - set(corpus.subjects)):
            raise FileExistsError(
                f"{path}: replacing it would lose {format_count(len(lost_subjects), 'subject')} "
                f"({format_listing(lost_subjects)}); use mmcore add to extend it, or --overwrite"
            )
        files = previous_model.gallery_.files
        if names := files.find_incomplete_subjects(list_records(corpus, "TRAIN")):
            raise FileExistsError(
                f"{path}: replacing it would lose files that were added to "
                f"{format_listing(names)}; copy them into the corpus, or pass --overwrite"
            )
    elif previous_model is not None:
        kind = type(previous_model).__name__
        raise FileExistsError(f"{path}: it holds a {kind}; pass --overwrite to replace it")


def _warn_about_fewer_samples(previous_model: object, recognizer: "Recognizer") -> None:
    from mmcore.datasets.files import format_listing
    from mmcore.recognizer.recognizer import Recognizer

    if isinstance(previous_model, Recognizer):
        summaries = recognizer.describe_subjects()
        names = [
            name
            for name, previous in previous_model.describe_subjects().items()
            if any(
                new is not None and new < (old or 0)
                for old, new in zip(previous[:2], summaries[name][:2], strict=True)
            )
        ]
        if names:
            warnings.warn(
                f"{format_listing(names)}: fewer samples than in the replaced model", stacklevel=1
            )


def _print_file_counts(recognizer: "Recognizer", corpus: "Corpus") -> None:
    redundant_counts = Counter(record.subject for record in corpus.redundant)
    columns = dict.fromkeys(["Recordings", "Images", "Videos", "Skipped"], ",d")
    rows = [
        (format_subject(name), *counts[:3], counts.skipped + redundant_counts[name])
        for name, counts in recognizer.enrollment_summary_.items()
    ]
    print_table(Table("enrollment", "", {"Person": "", **columns}, rows))


def _format_gallery_size(recognizer: "Recognizer") -> str:
    return format_count(len(recognizer.people_), "person", "people")
