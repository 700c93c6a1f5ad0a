"""Rebuild the neural recipe's voice background from the public corpora in MMCORE_DATA.

It needs CAM++, from the hub or in MMCORE_MODELS, and takes its UBMs from the robust background.

Usage: python benchmarks/train_neural_background.py [OUTPUT_PATH]
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from embedding_cache import EmbeddingCache
from voice_corpora import CORPUS_DIRECTORIES, TRAINING, list_population_records, list_voice_records

import mmcore
from mmcore.backends.embedding import EmbeddingBackend
from mmcore.backends.pretrained.fused_voice import FusedVoiceEncoder
from mmcore.backends.pretrained.source import EncoderSource
from mmcore.datasets.sampling import select_spaced_indices
from mmcore.recognizer.shipped import SHIPPED_DIRECTORY, load_shipped_background
from mmcore.recognizer.training import BackgroundTrainer

# The seconds that are taken from the middle of each third of a `population` recording.
EXCERPT_DURATIONS = (1.0, 4.0, 2.5)
MAX_CORPUS_RECORDS = {"audiobooks": 100, "paired": 40, "speakers": 120, "numbers": 150}


def create_trainer():
    encoder = FusedVoiceEncoder(EncoderSource.from_argument("campplus", "voice"))
    return BackgroundTrainer(
        EmbeddingBackend(encoder, max_cohort_rank=0, nuisance_rank=8),
        augmented_copy_count=3,
        trials_per_subject=40,
    )


def read_waveform(path):
    return mmcore.read_audio(path, max_sample_rate=16_000)


def list_population_excerpts(data_directory):
    """Return records whose sources are waveforms, `EXCERPT_DURATIONS` for each reader in turn."""
    records = []
    for record in list_population_records(data_directory):
        samples, rate = read_waveform(record.source)
        for third, duration in zip(np.array_split(samples, 3), EXCERPT_DURATIONS, strict=True):
            start = max(len(third) - round(duration * rate), 0) // 2
            records.append(record._replace(source=(third[start:][: round(duration * rate)], rate)))
    return records


def extract_training_sets(trainer, data_directory):
    """Return the set that trains the whitening, and the one for projection and calibration."""
    excerpts = list_population_excerpts(data_directory)
    population = trainer.extract_training_set([excerpts], lambda source: source, copy_counts=[1])
    corpora = [excerpts[1::3]]
    for name in CORPUS_DIRECTORIES:
        records = list_voice_records(data_directory, name, TRAINING)
        indices = select_spaced_indices(len(records), MAX_CORPUS_RECORDS.get(name, len(records)))
        corpora.append(
            [records[i]._replace(source=read_waveform(records[i].source)) for i in indices]
        )
    # `population` has one recording per reader, so it gives no calibration trials.
    copy_counts = [0] + [trainer.augmented_copy_count] * len(CORPUS_DIRECTORIES)
    return population, trainer.extract_training_set(corpora, lambda x: x, copy_counts=copy_counts)


def train_background(trainer, population, training_set):
    encoder = trainer.backend.encoder
    ubms = load_shipped_background("robust", "voice").model.encoder_parameters
    labels = population.sample_index.subjects
    parameters = encoder.train_parameters(population.features, labels, ubms)
    background = trainer.train_background(training_set, parameters)
    # The fingerprint identifies the network in any export, so this one's checksum is not shipped.
    encoder = replace(encoder, source=replace(encoder.source, sha256=None))
    return replace(background, backend=replace(trainer.backend, encoder=encoder))


def main():
    trainer = create_trainer()
    with EmbeddingCache().patch_networks():
        training_sets = extract_training_sets(trainer, Path(os.environ["MMCORE_DATA"]))
    output_path = sys.argv[1] if len(sys.argv) > 1 else SHIPPED_DIRECTORY / "neural-voice.npz"
    mmcore.save(train_background(trainer, *training_sets), output_path)


if __name__ == "__main__":
    main()
