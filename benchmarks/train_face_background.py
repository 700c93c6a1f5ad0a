"""Rebuild the shipped face background from the public corpora in MMCORE_DATA.

Usage: python benchmarks/train_face_background.py [OUTPUT_PATH]
"""

import os
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from face_corpora import list_face_records, read_face

import mmcore
from mmcore.backends.embedding import EmbeddingBackend
from mmcore.backends.texture_encoder import TextureEncoder
from mmcore.features.face.alignment import ImagePyramid
from mmcore.features.face.warping import FaceWarper, sample_patch
from mmcore.recognizer.shipped import SHIPPED_DIRECTORY
from mmcore.recognizer.training import BackgroundTrainer
from mmcore.recognizer.trials import TrialSimulator
from mmcore.scoring.projection import normalize_vectors

# The augmented copies of each image. `paired` alone has sessions on different days, and gets most.
COPY_COUNTS = {"portraits": 5, "paired": 11, "faces": 3, "videos": 5}


@dataclass(frozen=True)
class UncontrolledTrialSimulator(TrialSimulator):
    """Adds trials in which much of each embedding is replaced by a random vector.

    Every training corpus is posed within days. Over years, expression, age and make-up change an
    embedding in ways that augmentation does not imitate, and the calibration must allow for that.

    Attributes
    ----------
    retained_fractions : tuple of float
        The mean fraction of an embedding's squared length that is kept, in each added set.
    uncontrolled_weight : float
        Of each added set, relative to the unchanged trials.
    """

    retained_fractions: tuple[float, ...] = (0.7, 0.45)
    uncontrolled_weight: float = 0.3

    def simulate_trials(self, backend, model, embeddings, index, target_count, rng):
        simulate = super().simulate_trials
        labeled_sets = simulate(backend, model, embeddings, index, target_count, rng)
        rows = np.flatnonzero(index.copies == 0)
        weight = self.uncontrolled_weight * target_count
        for fraction in self.retained_fractions:
            varied = vary_embeddings([embeddings[row] for row in rows], fraction, rng)
            labeled_sets += simulate(
                backend, model, varied, index.select_samples(rows), weight, rng
            )
        return labeled_sets


def vary_embeddings(embeddings, retained_fraction, rng):
    """Mix in noise, of which half is white and half has the covariance of the embeddings."""
    vectors = np.array([embedding.vectors[0] for embedding in embeddings])
    colored = rng.standard_normal((len(vectors), len(vectors))) @ (vectors - vectors.mean(axis=0))
    white = rng.standard_normal(vectors.shape)
    noise = normalize_vectors(normalize_vectors(colored) + normalize_vectors(white))
    fractions = np.minimum(retained_fraction * rng.uniform(0.4, 1.6, (len(vectors), 1)), 1)
    mixed = normalize_vectors(np.sqrt(fractions) * vectors + np.sqrt(1 - fractions) * noise)
    return [
        replace(embedding, vectors=vector[None].astype(np.float32))
        for embedding, vector in zip(embeddings, mixed, strict=True)
    ]


def create_trainer(encoder):
    return BackgroundTrainer(
        EmbeddingBackend(encoder),
        trials_per_subject=30,
        outlier_decay=0.5,
        simulator=UncontrolledTrialSimulator(round_count=4),
    )


def extract_training_set(data_directory):
    """Return the encoder with its mean face, and the features of `COPY_COUNTS` in order."""
    corpora = [list_face_records(data_directory, name, parity=0) for name in COPY_COUNTS]
    read_once = cache(read_face)
    faces = [read_once(record.source) for corpus in corpora for record in corpus]
    patches = (sample_patch(ImagePyramid(image), face.pose) for image, face in filter(None, faces))
    encoder = TextureEncoder(FaceWarper().fit(patches))
    return encoder, create_trainer(encoder).extract_training_set(
        corpora, read_once, copy_counts=list(COPY_COUNTS.values())
    )


def main():
    encoder, training_set = extract_training_set(Path(os.environ["MMCORE_DATA"]))
    output_path = sys.argv[1] if len(sys.argv) > 1 else SHIPPED_DIRECTORY / "robust-face.npz"
    mmcore.save(create_trainer(encoder).train_background(training_set), output_path)


if __name__ == "__main__":
    main()
