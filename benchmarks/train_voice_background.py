"""Rebuild the shipped voice background from the public corpora in MMCORE_DATA.

Usage: python benchmarks/train_voice_background.py [OUTPUT_PATH]
"""

import os
import sys
from pathlib import Path

from voice_corpora import CORPUS_DIRECTORIES, TRAINING, list_population_records, list_voice_records

import mmcore
from mmcore.backends.embedding import EmbeddingBackend
from mmcore.backends.gmm_ubm.encoder import SupervectorEncoder
from mmcore.datasets.sampling import select_spaced_indices
from mmcore.recognizer.training import BackgroundTrainer, TrainingSet

SHIPPED_PATH = Path(mmcore.__file__).parent / "recognizer/backgrounds/robust-voice.npz"
TRAINER = BackgroundTrainer(
    EmbeddingBackend(SupervectorEncoder()),
    augmented_copy_count=4,
    min_outlier_probability=0.125,
    max_resemblance=2.5,
    projection_ridge=0.03,
)
# The corpora of short recordings are subsampled to this many records.
MAX_CORPUS_RECORDS = 180


def extract_training_set(data_directory: Path) -> TrainingSet:
    """Return the features of `population` (domain 0), and of `CORPUS_DIRECTORIES` in order."""
    corpora = [list_population_records(data_directory)]
    for name in CORPUS_DIRECTORIES:
        records = list_voice_records(data_directory, name, TRAINING)
        corpora.append(
            [records[i] for i in select_spaced_indices(len(records), MAX_CORPUS_RECORDS)]
        )
    # `population` has one recording per reader, so it gives no calibration trials.
    copy_counts = [0] + [TRAINER.augmented_copy_count] * len(CORPUS_DIRECTORIES)
    return TRAINER.extract_training_set(corpora, mmcore.read_audio, copy_counts=copy_counts)


def train_ubms(training_set: TrainingSet):
    """Train the UBMs on `population` alone, so that no calibration subject or device is in them."""
    features, index = training_set
    is_population = index.domains == 0
    return TRAINER.backend.encoder.train_parameters(
        [item for item, is_used in zip(features, is_population, strict=True) if is_used],
        index.subjects[is_population],
    )


def main() -> None:
    training_set = extract_training_set(Path(os.environ["MMCORE_DATA"]))
    background = TRAINER.train_background(training_set, train_ubms(training_set))
    mmcore.save(background, sys.argv[1] if len(sys.argv) > 1 else SHIPPED_PATH)


if __name__ == "__main__":
    main()
