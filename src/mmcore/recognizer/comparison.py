"""Scoring of trial lists: pairs of an enrollment and a test, with no gallery."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mmcore._parallel import map_in_threads
from mmcore._progress import ProgressCallback, ProgressCounter
from mmcore._types import Floats, Indices
from mmcore.backends.templates import Embedding
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.enrollment import embed_source
from mmcore.recognizer.gallery import Gallery
from mmcore.recognizer.inputs import Source
from mmcore.recognizer.pooling import pool_llrs
from mmcore.recognizer.scorer import create_reader
from mmcore.recognizer.sources import MODALITIES


def compare_sources(
    gallery: Gallery,
    config: RecognizerConfig,
    enrollments: Sequence[Sequence[Source]],
    tests: Sequence[Sequence[Source]],
    pairs: ArrayLike,
    progress: ProgressCallback | None,
) -> Floats:
    """Return the LLR of each pair, or NaN if its two sides share no usable modality.

    Only the backgrounds of `gallery` are used, and only the sources that a pair refers to are read.
    """
    index_pairs = _check_index_pairs(pairs, (len(enrollments), len(tests)))
    sides = [
        {index: items[index] for index in np.unique(indices).tolist()}
        for items, indices in zip((enrollments, tests), index_pairs.T, strict=True)
    ]
    sources = {source.key: source for side in sides for item in side.values() for source in item}
    reader = create_reader(gallery, config)

    def embed_modalities(source: Source) -> tuple[Embedding | None, Embedding | None]:
        voice, faces = embed_source(gallery, reader, source)
        return voice, faces[0].embedding if faces and faces[0].is_main else None

    counter = ProgressCounter(progress, len(sources))
    results = map_in_threads(
        embed_modalities, [*sources.values()], counter.advance, Source.is_large
    )
    embeddings = dict(zip(sources, results, strict=True))
    llrs = np.full((len(MODALITIES), len(index_pairs)), np.nan)
    for position, modality in enumerate(MODALITIES):
        if scorer := gallery.get_template_scorer(modality):
            enrolled, probes = (
                {
                    index: [e for source in item if (e := embeddings[source.key][position])]
                    for index, item in side.items()
                }
                for side in sides
            )
            llrs[position] = _score_pairs(scorer.background, config, enrolled, probes, index_pairs)
    return np.where(np.isnan(llrs).all(axis=0), np.nan, np.nansum(llrs, axis=0))


def _check_index_pairs(pairs: ArrayLike, counts: tuple[int, int]) -> Indices:
    indices = np.asarray(pairs)
    if not indices.size:
        return np.empty((0, 2), np.intp)
    if indices.dtype.kind not in "iu" or indices.shape[1:] != (2,):
        raise ValueError(
            f"index_pairs must be integers of shape (n_trials, 2), not {indices.shape}"
        )
    if (indices < 0).any() or (indices >= counts).any():
        raise ValueError(f"index_pairs must be from 0 to below the lengths {counts}")
    return indices.astype(np.intp)


def _score_pairs(
    background: ModalityBackground,
    config: RecognizerConfig,
    enrollments: dict[int, list[Embedding]],
    tests: dict[int, list[Embedding]],
    index_pairs: Indices,
) -> Floats:
    """Score one modality, each enrollment as a gallery of one, so no trial depends on another."""
    llrs = np.full(len(index_pairs), np.nan)
    trials = defaultdict(list)
    for row, (enrollment_index, test_index) in enumerate(index_pairs.tolist()):
        if enrollments[enrollment_index] and tests[test_index]:
            trials[enrollment_index].append((row, tests[test_index]))
    for enrollment_index, group in trials.items():
        template = background.enroll_subject(enrollments[enrollment_index])
        probes = [embedding for _, test in group for embedding in test]
        values = background.compute_llrs(background.build_gallery([template]), probes)
        start = 0
        for row, test in group:
            llrs[row] = pool_llrs(values[start : start + len(test)], config.file_correlation)[0]
            start += len(test)
    return llrs
