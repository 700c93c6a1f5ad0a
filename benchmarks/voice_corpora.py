"""The voice corpora, split by subject: even positions train, and odd positions are measured."""

from pathlib import Path

from mmcore.datasets.corpus import read_corpus
from mmcore.datasets.records import MediaRecord

TRAINING, EVALUATION = 0, 1
# The corpora with several recordings of each subject, and the directories of each.
CORPUS_DIRECTORIES = {
    "audiobooks": ("audiobooks",),
    "paired": ("paired/train", "paired/test"),
    "speakers": ("speakers/train", "speakers/test"),
    "numbers": ("numbers",),
    "videos": ("videos",),
}
_IS_ENROLLMENT = {
    "audiobooks": lambda record: record.session == "chapter0",
    "paired": lambda record: record.session == "s01",
    "speakers": lambda record: record.source.parents[1].name == "train",
    "numbers": lambda record: record.source.stem.startswith("take0"),
    "videos": lambda record: record.source.stem in {"0", "1", "5"},
}


def list_voice_records(data_directory: Path, name: str, parity: int) -> list[MediaRecord[Path]]:
    """Return the recordings or videos of the subjects at even (0) or odd (1) sorted positions."""
    corpora = [read_corpus(data_directory / directory) for directory in CORPUS_DIRECTORIES[name]]
    subjects = corpora[0].subjects[parity::2]
    records = [record for corpus in corpora for record in corpus.recordings + corpus.videos]
    return [record for record in records if record.subject in subjects]


def list_population_records(data_directory: Path) -> list[MediaRecord[Path]]:
    """Return one recording of each of 251 readers."""
    paths = sorted((data_directory / "population").glob("*.opus"))
    return [MediaRecord(path.stem, None, path) for path in paths]


def is_enrollment_record(name: str, record: MediaRecord[Path]) -> bool:
    """Return whether `record` is enrolled, and not a probe, in the benchmark of corpus `name`."""
    return _IS_ENROLLMENT[name](record)
