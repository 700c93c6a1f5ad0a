"""Open-set figures of any modality or fusion, from galleries drawn out of cached embeddings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.isotonic import IsotonicRegression

from mmcore import metrics
from mmcore.backends.templates import Embedding
from mmcore.datasets.records import MediaRecord
from mmcore.fusion import posteriors
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.config import RecognizerConfig

GALLERY_SIZES = (1, 2, 3, 7, 15)
CONFIDENT_PROBABILITY = 0.9
MIN_NAMING_PROBABILITY = RecognizerConfig().min_name_probability

EmbeddedRecords = Sequence[MediaRecord[Embedding | None]]


def embed_records(
    background: ModalityBackground,
    records: Iterable[MediaRecord[Any]],
    load_media: Callable[[Any], Any],
) -> EmbeddedRecords:
    """Replace each source by its embedding, or by None if it is unusable."""
    return [
        record._replace(source=None if media is None else background.represent_media(media))
        for record in records
        for media in [load_media(record.source)]
    ]


class ModalityTrials:
    """One modality's templates and probes. A probe without an embedding has LLRs of 0."""

    def __init__(
        self, background: ModalityBackground, enrollment: EmbeddedRecords, probes: EmbeddedRecords
    ) -> None:
        self.background, self.probes = background, probes
        usable = [record for record in enrollment if record.source is not None]
        self.templates = {}
        for subject in sorted({record.subject for record in usable}):
            _, sessions, embeddings = zip(*(r for r in usable if r.subject == subject), strict=True)
            self.templates[subject] = background.enroll_subject(embeddings, sessions)

    def compute_llrs(self, subjects: Sequence[str]) -> np.ndarray:
        """Return the LLRs, (n_probes, n_subjects), against a gallery of only `subjects`."""
        gallery = self.background.build_gallery([self.templates[name] for name in subjects])
        rows = [row for row, probe in enumerate(self.probes) if probe.source is not None]
        llrs = np.zeros((len(self.probes), len(subjects)))
        llrs[rows] = self.background.compute_llrs(gallery, [self.probes[r].source for r in rows])
        return llrs


class OpenSetFigures(NamedTuple):
    """The figures at one gallery size. Rates are fractions, and Cllr is in bits.

    Attributes
    ----------
    named : float
        Of the enrolled subjects' probes, those given the right name.
    false : float
        Of the out-of-set probes, those given any name.
    wrong_confident : float
        Of the answers above 0.9, names and "unknown" alike, those that are wrong. Enrolled and
        out-of-set probes have equal total weight, as the default prior assumes.
    cllr, min_cllr, eer : float
        Of target trials against out-of-set ones.
    rank_1 : float
    """

    named: float
    false: float
    wrong_confident: float
    cllr: float
    min_cllr: float
    eer: float
    rank_1: float

    def __str__(self) -> str:
        return (
            f"named {self.named:.1%}, false {self.false:.1%}, wrong above 0.9 "
            f"{self.wrong_confident:.1%}, Cllr {self.cllr:.3f} (minimum {self.min_cllr:.3f})"
        )


@dataclass(frozen=True)
class OpenSetBenchmark:
    """Draws galleries at random. The probes of the other subjects are out of set.

    Attributes
    ----------
    modalities : sequence of ModalityTrials
        Their LLRs are added, so their probes must correspond one to one.
    draw_count : int
        Galleries per size.
    unused : sequence of str
        Subjects who have templates but are never enrolled.
    """

    modalities: Sequence[ModalityTrials]
    draw_count: int = 40
    unused: Sequence[str] = ()

    @property
    def subjects(self) -> list[str]:
        """The subjects that every modality enrolled."""
        enrolled = set.intersection(*(set(trials.templates) for trials in self.modalities))
        return sorted(enrolled - set(self.unused))

    def compute_llrs(self, subjects: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the fused LLRs, and each probe's column or -1 if it is out of set."""
        columns = {name: column for column, name in enumerate(subjects)}
        truth = np.array([columns.get(probe.subject, -1) for probe in self.modalities[0].probes])
        return np.sum([trials.compute_llrs(subjects) for trials in self.modalities], axis=0), truth

    def measure_closed_set(self) -> tuple[float, float]:
        """Return rank-1 and the EER with every subject enrolled."""
        llrs, truth = self.compute_llrs(self.subjects)
        llrs, truth = llrs[truth >= 0], truth[truth >= 0]
        return compute_rank_1(llrs, truth), metrics.eer(*metrics.split_scores(llrs, truth))

    def measure_size(self, size: int, fillers: Sequence[str] = ()) -> OpenSetFigures:
        """Return the figures of galleries of `size` subjects.

        `fillers` are subjects who are in every gallery and have no probes. They count in `size`.
        """
        rng = np.random.default_rng(size)
        candidates = [name for name in self.subjects if name not in fillers]
        drawn_count = size - len(fillers)
        if not 0 < drawn_count < len(candidates):
            raise ValueError(f"size={size} leaves no out-of-set subject of {len(candidates)}")
        # Consecutive windows of shuffled subjects enroll each about equally often.
        galleries: list[list[str]] = []
        while len(galleries) < self.draw_count:
            order = rng.permutation(candidates).tolist()
            starts = range(0, len(order) - drawn_count + 1, drawn_count)
            galleries += [[*order[start : start + drawn_count], *fillers] for start in starts]
        llrs, truth = zip(*map(self.compute_llrs, galleries), strict=True)
        return compute_figures(np.concatenate(llrs), np.concatenate(truth))

    def measure_sizes(self, sizes: Iterable[int] = GALLERY_SIZES) -> Mapping[int, OpenSetFigures]:
        """Return the figures by size. A size is reduced so that one subject stays out of set."""
        feasible_sizes = sorted({min(size, len(self.subjects) - 1) for size in sizes})
        return {size: self.measure_size(size) for size in feasible_sizes}


def compute_figures(llrs: np.ndarray, truth: np.ndarray) -> OpenSetFigures:
    """Summarize LLRs, (n_probes, n_subjects), given each probe's column or -1."""
    is_enrolled = truth >= 0
    probabilities = posteriors(llrs, stranger_prior=0.5)
    is_named = probabilities.max(axis=1) >= MIN_NAMING_PROBABILITY
    is_correct = np.where(is_named, probabilities.argmax(axis=1), -1) == truth
    confidence = np.where(is_named, probabilities.max(axis=1), 1 - probabilities.sum(axis=1))
    weights = np.where(is_enrolled, 1 / is_enrolled.sum(), 1 / (~is_enrolled).sum())
    weights *= confidence > CONFIDENT_PROBABILITY
    targets, nontargets = llrs[is_enrolled, truth[is_enrolled]], llrs[~is_enrolled].ravel()
    return OpenSetFigures(
        float(is_correct[is_enrolled].mean()),
        float(is_named[~is_enrolled].mean()),
        float(weights @ ~is_correct / (weights.sum() or 1)),
        metrics.cllr(targets, nontargets),
        compute_min_cllr(targets, nontargets),
        metrics.eer(targets, nontargets),
        compute_rank_1(llrs[is_enrolled], truth[is_enrolled]),
    )


def compute_rank_1(llrs: np.ndarray, truth: np.ndarray) -> float:
    """Return the fraction of probes whose subject alone has the highest LLR."""
    target_llrs = llrs[np.arange(len(truth)), truth]
    return float(np.mean((llrs >= target_llrs[:, None]).sum(axis=1) == 1))


def compute_min_cllr(targets: np.ndarray, nontargets: np.ndarray) -> float:
    """Return Cllr after the best monotonic map of these very scores."""
    is_target = np.repeat([True, False], [len(targets), len(nontargets)])
    weights = np.where(is_target, 0.5 / len(targets), 0.5 / len(nontargets))
    scores = np.append(targets, nontargets)
    fitted = IsotonicRegression(y_min=0, y_max=1, out_of_bounds="clip").fit_transform(
        scores, is_target, sample_weight=weights
    )
    return float(-weights @ np.log2(np.where(is_target, fitted, 1 - fitted)))


def select_worst_figures(figures: Iterable[OpenSetFigures]) -> OpenSetFigures:
    """Return each figure's worst value, with the Cllr pair whose difference is largest."""
    rows = list(figures)
    worst_calibrated = max(rows, key=lambda row: row.cllr - row.min_cllr)
    return worst_calibrated._replace(
        named=min(row.named for row in rows),
        false=max(row.false for row in rows),
        wrong_confident=max(row.wrong_confident for row in rows),
        eer=max(row.eer for row in rows),
        rank_1=min(row.rank_1 for row in rows),
    )


def record_open_set_figures(record_measurement, label, figures, min_named, max_wrong):
    """Record the named rate at each size, and the worst other figures, which are returned."""
    for size, row in figures.items():
        record_measurement(f"{label}: named of {size}", 100 * row.named, "%", at_least=min_named)
    worst = select_worst_figures(figures.values())
    for name, value in ("false", worst.false), ("wrong above 0.9", worst.wrong_confident):
        record_measurement(f"{label}: {name}", 100 * value, "%", at_most=max_wrong)
    record_measurement(f"{label}: Cllr", worst.cllr, "bits")
    excess, max_excess = worst.cllr - worst.min_cllr, None if max_wrong is None else 0.05
    record_measurement(f"{label}: Cllr over its minimum", excess, "bits", at_most=max_excess)
    return worst
