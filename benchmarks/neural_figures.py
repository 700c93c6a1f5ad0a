"""What the benchmarks of the neural recipe share: the cosine baseline, and their report rows."""

import numpy as np
import pytest
from open_set import OpenSetBenchmark, compute_rank_1, select_worst_figures

from mmcore import metrics
from mmcore.backends.pretrained.store import MODELS, find_model
from mmcore.scoring.projection import normalize_vectors

GALLERY_SIZES = (1, 3, 15, 50)


def require_model(name):
    """Return a pretrained model's path, or skip the benchmark. This downloads nothing."""
    pytest.importorskip("onnxruntime")
    return find_model(MODELS[name]) or pytest.skip(f"run `mmcore models download {name}` first")


def measure_cosine(enrollment, probes):
    """Return rank-1 and the EER of the cosine to each subject's mean unit embedding.

    The records' sources are embeddings. A probe that has None gets the lowest score.
    """
    subjects = sorted({record.subject for record in enrollment})
    sums = {}
    for subject, _, vector in enrollment:
        if vector is not None:
            sums[subject] = sums.get(subject, 0) + normalize_vectors(np.ravel(vector))
    templates = normalize_vectors(np.array([sums[subject] for subject in subjects]))
    scores = np.full((len(probes), len(subjects)), -1.0)
    for row, (_, _, vector) in enumerate(probes):
        if vector is not None:
            scores[row] = templates @ normalize_vectors(np.ravel(vector))
    truth = np.array([subjects.index(record.subject) for record in probes])
    return compute_rank_1(scores, truth), metrics.eer(*metrics.split_scores(scores, truth))


def measure_gallery_sizes(modalities, fillers):
    """Return the open-set figures at each of `GALLERY_SIZES`, as far as the subjects suffice.

    Up to half of the probed subjects are drawn, and `fillers`, who have no probes, fill the rest.
    """
    fillers = list(dict.fromkeys(fillers))
    max_drawn = len(OpenSetBenchmark(modalities, unused=fillers).subjects) // 2
    figures = {}
    for size in sorted({min(size, max_drawn + len(fillers)) for size in GALLERY_SIZES}):
        count = max(size - max_drawn, 0)
        benchmark = OpenSetBenchmark(modalities, unused=fillers[count:])
        figures[size] = benchmark.measure_size(size, fillers[:count])
    return figures


def record_closed_set(record_measurement, label, neural, cosine, robust):
    """Record three pairs of rank-1 and EER. The target is the better of the two baselines."""
    best_rank_1, best_eer = max(cosine[0], robust[0]), min(cosine[1], robust[1])
    for name, (rank_1, eer) in ("network's cosine", cosine), ("robust", robust):
        record_measurement(f"{label}: rank-1 of {name}", 100 * rank_1, "%")
        record_measurement(f"{label}: EER of {name}", 100 * eer, "%")
    record_measurement(f"{label}: rank-1", 100 * neural[0], "%", at_least=100 * best_rank_1)
    record_measurement(f"{label}: EER", 100 * neural[1], "%", at_most=100 * best_eer)
    assert neural[0] > 0.8, label


def record_open_set(record_measurement, label, figures, min_named, max_false):
    """Record the named rate at each size, and the worst error rates over the sizes."""
    for size, row in figures.items():
        record_measurement(f"{label}: named of {size}", 100 * row.named, "%", at_least=min_named)
    worst = select_worst_figures(figures.values())
    record_measurement(f"{label}: false", 100 * worst.false, "%", at_most=max_false)
    record_measurement(f"{label}: wrong above 0.9", 100 * worst.wrong_confident, "%", at_most=2)
    assert worst.false < 0.2, label
    assert figures[min(figures)].named > 0.4, label
