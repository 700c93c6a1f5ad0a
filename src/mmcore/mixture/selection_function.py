"""The likelihood of a sample that a selection function has thinned, by importance sampling.

A row y with errors U is observed with probability s(y), so its density is s(y) p(y | U) / Z(U),
where Z(U) is the integral of the numerator. As in Melchior and Goulding (2018), EM adds the
statistics of the rows that were lost. Here those are the model's own moments less the moments of
the selected region, and that region is integrated over one fixed quasi-random sample. So
`selection` is not called during the updates, and EM is deterministic and can be accelerated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore._validation import as_numeric_array
from mmcore.mixture.data.dataset import Dataset, broadcast_rows
from mmcore.mixture.data.subsets import iterate_batches, take_rows
from mmcore.mixture.e_step.accumulate import accumulate_statistics, score_rows
from mmcore.mixture.initialization.kmeans import run_bisecting_kmeans
from mmcore.mixture.initialization.subsample import draw_subsample
from mmcore.mixture.m_step.update import MStep
from mmcore.mixture.parameters import MixtureParameters, as_matrices
from mmcore.mixture.statistics import SufficientStatistics

SelectionFunction: TypeAlias = Callable[[Floats], Any]

MIN_DRAWS, MAX_DRAWN_VALUES = 2**12, 2**22
SCORING_DRAWS_PER_ROW = 32  # a total log-likelihood multiplies the error of Z by the row count
MIN_BLOCK_DRAWS = 64  # for each component, width and error group
ROWS_PER_GROUP, MAX_ERROR_GROUPS = 512, 64
ERROR_SAMPLE_ROWS = 4096
COMPLETIONS_PER_ROW = 32
BATCH_ROWS = 2**16


class ImportanceSample(NamedTuple):
    """Fixed points, in groups, that estimate the integral of s(y) p(y) over each group's domain."""

    dataset: Dataset
    log_factors: Floats  # (m,): log s(y) less the log of the density of draws at y
    groups: Indices  # (m,): ascending, with no group empty
    group_weights: Floats  # the total weight of the observed rows that each group stands for

    def integrate(self, parameters: MixtureParameters) -> tuple[Floats, Floats]:
        """Return the log of each group's integral, and each point's fraction of it."""
        log_terms = score_rows(self.dataset, parameters, "log_densities")[0] + self.log_factors
        starts = self.groups.searchsorted(np.arange(len(self.group_weights)))
        maxima = np.maximum.reduceat(log_terms, starts)
        terms = np.exp(log_terms - maxima[self.groups])
        sums = np.add.reduceat(terms, starts)
        return maxima + np.log(sums), terms / sums[self.groups]

    def accumulate(self, parameters: MixtureParameters) -> tuple[Floats, SufficientStatistics]:
        """Return the log integrals, and the expected statistics of the rows that they stand for."""
        log_integrals, fractions = self.integrate(parameters)
        weighted = replace(self.dataset, weights=fractions * self.group_weights[self.groups])
        statistics = accumulate_statistics(weighted, parameters)
        log_likelihood = float(self.group_weights @ log_integrals)
        return log_integrals, statistics._replace(log_likelihood=log_likelihood)


@dataclass(frozen=True)
class SelectionModel:
    """The terms that selection adds to the log-likelihood and the statistics of a dataset."""

    region: ImportanceSample  # over all space, with a group for each typical error covariance
    max_probability: float  # `region` is relative to this, so that EM imputes fewer rows
    # Rows in which s depends on a missing value, and for each a group over its missing values.
    incomplete_rows: Dataset | None
    completions: ImportanceSample | None

    @classmethod
    def create(
        cls,
        dataset: Dataset,
        selection: SelectionFunction,
        proposal: MixtureParameters,
        draws_per_row: int = 1,
    ) -> "SelectionModel":
        """Draw the samples from `proposal`, a mixture that covers the rows of `dataset`."""
        errors, group_weights = _group_errors(dataset, proposal)
        region, maximum = _sample_region(
            dataset, selection, proposal, errors, group_weights, draws_per_row
        )
        if not dataset.summary.n_missing:
            return cls(region, maximum, None, None)
        return cls(region, maximum, *_sample_completions(dataset, selection, proposal, maximum))

    def correct_statistics(
        self, parameters: MixtureParameters, statistics: SufficientStatistics
    ) -> tuple[SufficientStatistics, float]:
        """Return the statistics of the population before selection, and its observed fraction.

        Their log-likelihood is that of the observed rows given selection, up to a constant.
        """
        log_integrals, selected = self.region.accumulate(parameters)
        group_weights = self.region.group_weights
        population_size = float(group_weights @ np.exp(-np.maximum(log_integrals, -50)))
        counts = population_size * parameters.weights
        scatters = (parameters.covariances.T * counts).T
        population = SufficientStatistics(0.0, counts, np.zeros(parameters.means.shape), scatters)
        statistics = statistics + population + _negate(selected)
        if self.completions is not None and self.incomplete_rows is not None:
            statistics += self.completions.accumulate(parameters)[1]
            statistics += _negate(accumulate_statistics(self.incomplete_rows, parameters))
        return statistics, self.max_probability * float(group_weights.sum()) / population_size


def compute_selected_log_likelihood(
    dataset: Dataset, selection: SelectionFunction, parameters: MixtureParameters
) -> float:
    """Return the total log-likelihood of a validated dataset given selection, up to a constant."""
    check_selection(dataset, selection)
    statistics = accumulate_statistics(dataset, parameters)
    # One update moves the components onto the observed rows, where the draws are needed.
    m_step = MStep("full" if parameters.is_full else "diag")
    updated = m_step.maximize_likelihood(parameters, statistics)
    proposal = replace(
        updated, covariances=0.9 * updated.covariances + 0.1 * parameters.covariances
    )
    model = SelectionModel.create(dataset, selection, proposal, SCORING_DRAWS_PER_ROW)
    return model.correct_statistics(parameters, statistics)[0].log_likelihood


def check_selection(dataset: Dataset, selection: SelectionFunction) -> None:
    """Raise ValueError unless `selection` is a function under which every row is possible."""
    if not callable(selection):
        raise ValueError(
            "selection must be a function from rows to the probability that each is observed, "
            f"not a {type(selection).__name__}"
        )
    if dataset.projection is not None:
        raise ValueError("selection cannot be combined with projection")
    dataset.map_reduce(partial(_check_chunk, selection))


def _check_chunk(selection: SelectionFunction, chunk: Dataset) -> int:
    for batch in iterate_batches(chunk, BATCH_ROWS):
        is_checked = ~_find_missing_values(batch).any(axis=1)
        if batch.weights is not None:
            is_checked &= batch.weights > 0
        indices = np.flatnonzero(is_checked)
        if (
            len(indices)
            and not (probabilities := _evaluate(selection, batch.values[indices])).all()
        ):
            raise ValueError(
                f"selection is 0 for row {batch.row_offset + indices[probabilities.argmin()]}, "
                "which was observed: it must return the probability that a row with these "
                "measured values is in X"
            )
    return 0


def _evaluate(selection: SelectionFunction, rows: Array) -> Floats:
    """Return the validated probabilities of `rows`. The function gets a copy."""
    values = as_numeric_array(selection(np.array(rows, np.float64)), "the result of selection")
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise ValueError(
            f"selection must return one probability for each of its {len(rows)} rows, not the "
            f"shape {values.shape}"
        )
    probabilities = values.astype(np.float64).ravel()
    if not (is_valid := (probabilities >= 0) & (probabilities <= 1 + 1e-9)).all():
        index = is_valid.argmin()
        raise ValueError(
            f"selection must return probabilities from 0 to 1 for any rows, but returned "
            f"{probabilities[index]} for {rows[index].tolist()}"
        )
    return probabilities


def _negate(statistics: SufficientStatistics) -> SufficientStatistics:
    return SufficientStatistics._make(-value for value in statistics)


def _find_missing_values(chunk: Dataset) -> Array:
    is_missing = np.isnan(chunk.values)
    if (errors := chunk.errors) is not None:
        is_missing |= (
            errors.diagonal(0, 1, 2) if errors.shape[2] > 1 else errors[..., 0]
        ) == np.inf
    return is_missing


def _get_error_matrices(rows: Dataset) -> Floats:
    """Return errors (n, d, d). An unknown variance becomes its feature's median, uncorrelated."""
    n, d = rows.values.shape
    if (errors := broadcast_rows(rows.errors, n)) is None:
        return np.zeros((n, d, d))
    variances = np.array(errors.diagonal(0, 1, 2) if errors.shape[2] > 1 else errors[..., 0])
    is_missing = _find_missing_values(rows)
    for column, is_unknown in zip(variances.T, is_missing.T, strict=True):
        known = column[np.isfinite(column) if is_unknown.all() else ~is_unknown]
        column[is_unknown] = np.median(known) if len(known) else 0
    matrices = np.zeros((n, d, d))
    if errors.shape[2] > 1:
        np.copyto(matrices, errors, where=~(is_missing[:, :, None] | is_missing[:, None, :]))
    matrices[:, range(d), range(d)] = variances
    return matrices


def _group_errors(dataset: Dataset, proposal: MixtureParameters) -> tuple[Floats, Floats]:
    """Return typical error covariances (g, d, d), and the weight of the rows nearest to each."""
    total_weight, d = dataset.summary.total_weight, dataset.n_features
    if not dataset.summary.has_errors:
        return np.zeros((1, d, d)), np.array([total_weight], np.float64)
    subsample = draw_subsample(dataset, ERROR_SAMPLE_ROWS)
    matrices = _get_error_matrices(take_rows(dataset, subsample.row_indices, None))
    # Z depends on the errors through the total covariance, so rows are grouped by its logarithm.
    scales = proposal.weights @ proposal.variances
    features = np.log1p(matrices.diagonal(0, 1, 2) / scales)
    n_groups = min(max(dataset.summary.effective_row_count // ROWS_PER_GROUP, 8), MAX_ERROR_GROUPS)
    centroids, _ = run_bisecting_kmeans(features, subsample.weights, int(n_groups))
    cells = MixtureParameters(np.ones(len(centroids)), centroids, np.ones(centroids.shape))
    sums = dataset.map_reduce(partial(_sum_errors, cells, scales))
    sums = sums[sums[:, 0] > 0]
    return (sums[:, 1:] / sums[:, :1]).reshape(-1, d, d), sums[:, 0]


def _sum_errors(cells: MixtureParameters, scales: Floats, chunk: Dataset) -> Floats:
    """Return, for each cell, the weight of its rows and their weighted, flattened errors' sum."""
    k, d = cells.means.shape
    sums = np.zeros((k, 1 + d * d))
    for batch in iterate_batches(chunk, max(1, MAX_DRAWN_VALUES // max(d * d, k))):
        matrices = _get_error_matrices(batch)
        features = Dataset(np.log1p(matrices.diagonal(0, 1, 2) / scales), n_threads=chunk.n_threads)
        (labels,) = score_rows(features, cells, "labels")
        weights = np.ones(len(batch)) if batch.weights is None else batch.weights
        for index, column in enumerate((1.0, *matrices.reshape(len(batch), -1).T)):
            sums[:, index] += np.bincount(labels, weights * column, k)
    return sums


def _draw_normal_points(n_points: int, n_features: int) -> Floats:
    """Return a fixed quasi-random normal sample. Each aligned block of 2**i points is balanced."""
    from scipy.special import ndtri  # SciPy is slow to import, and other fits don't need it.
    from scipy.stats.qmc import Sobol

    uniform = Sobol(n_features, seed=0).random_base2(math.ceil(math.log2(n_points)))[:n_points]
    points: Floats = ndtri(uniform + 2.0**-31)
    return points


def _create_error_dataset(points: Floats, errors: Floats, n_threads: int | None) -> Dataset:
    """Return a validated dataset, with errors in the form for which the kernels are fastest."""
    variances = errors.diagonal(0, 1, 2)
    if np.count_nonzero(errors) == np.count_nonzero(variances):
        errors = variances[:, :, None].copy()
    return Dataset(points, errors, n_threads=n_threads).validate_values()


def _sample_region(
    dataset: Dataset,
    selection: SelectionFunction,
    proposal: MixtureParameters,
    errors: Floats,
    group_weights: Floats,
    draws_per_row: int,
) -> tuple[ImportanceSample, float]:
    """Draw equally from two widened copies of each component, and keep the selectable points."""
    (k, d), n_groups = proposal.means.shape, len(errors)
    n_draws = draws_per_row * max(MIN_DRAWS, dataset.summary.effective_row_count)
    n_draws = min(n_draws, MAX_DRAWN_VALUES / (d * d if n_groups > 1 else d))
    block_size = 2 ** math.ceil(math.log2(max(n_draws / (2 * k * n_groups), MIN_BLOCK_DRAWS)))
    normal = _draw_normal_points(2 * k * n_groups * block_size, d).reshape(2 * k, n_groups, -1, d)
    # The wider copy bounds the importance weights where the population has longer tails.
    widths = np.repeat([1 + 0.5 / math.sqrt(d), 1 + 4 / math.sqrt(d)], k)[:, None, None]
    means = np.tile(proposal.means, (2, 1))
    covariances = np.tile(as_matrices(proposal.covariances), (2, 1, 1))
    points, log_densities = np.empty((n_groups, 2 * k * block_size, d)), []
    for group, error in enumerate(errors):
        mixture = MixtureParameters(np.full(2 * k, 0.5 / k), means, widths * (covariances + error))
        factors = np.linalg.cholesky(mixture.covariances)
        offsets = np.einsum("kij,knj->kni", factors, normal[:, group])
        points[group] = (means[:, None] + offsets).reshape(-1, d)
        drawn = Dataset(points[group], n_threads=dataset.n_threads)
        log_densities.append(score_rows(drawn, mixture, "log_densities")[0])
    probabilities = _evaluate(selection, points.reshape(-1, d)).reshape(n_groups, -1)
    if not probabilities.any(axis=1).all():
        raise ValueError(
            "selection is 0 almost everywhere near the rows: it must be a function of the values "
            "that it is given, and positive over a region"
        )
    groups, indices = probabilities.nonzero()
    maximum = float(probabilities.max())
    log_factors = np.log(probabilities[groups, indices] / (maximum * points.shape[1]))
    log_factors -= np.array(log_densities)[groups, indices]
    row_errors = errors if n_groups == 1 else errors[groups]
    selected = _create_error_dataset(points[groups, indices], row_errors, dataset.n_threads)
    return ImportanceSample(selected, log_factors, groups, group_weights), maximum


def _list_incomplete_rows(chunk: Dataset) -> list[tuple[Indices, Floats]]:
    weights = np.ones(len(chunk)) if chunk.weights is None else chunk.weights
    indices = np.flatnonzero(_find_missing_values(chunk).any(axis=1) & (weights > 0))
    return [(chunk.row_offset + indices, weights[indices].astype(np.float64))]


def _sample_completions(
    dataset: Dataset, selection: SelectionFunction, proposal: MixtureParameters, maximum: float
) -> tuple[Dataset | None, ImportanceSample | None]:
    """Draw the missing values of each row. Keep the rows whose probability depends on them."""
    row_indices, weights = map(
        np.concatenate, zip(*dataset.map_reduce(_list_incomplete_rows), strict=True)
    )
    if not len(row_indices):
        return None, None
    rows, d = take_rows(dataset, row_indices, weights), dataset.n_features
    is_missing, errors = _find_missing_values(rows), _get_error_matrices(rows)
    means, covariances = score_rows(rows, proposal, "posterior_means", "posterior_covariances")
    is_drawn = is_missing[:, :, None] & is_missing[:, None, :]
    factors = np.linalg.cholesky(np.where(is_drawn, 2.5 * (covariances + errors), np.eye(d)))
    normal = _draw_normal_points(len(rows) * COMPLETIONS_PER_ROW, d).reshape(len(rows), -1, d)
    normal *= is_missing[:, None]
    points = np.where(is_missing, means, rows.values)[:, None] + normal @ factors.mT
    probabilities = _evaluate(selection, points.reshape(-1, d)).reshape(len(rows), -1)
    is_dependent = np.ptp(probabilities, axis=1) > 0
    if not is_dependent.any():
        return None, None
    log_normalizers = np.log(factors.diagonal(0, 1, 2)).sum(axis=1)
    log_normalizers += 0.5 * math.log(math.tau) * is_missing.sum(axis=1)
    kept, draws = (probabilities * is_dependent[:, None]).nonzero()
    log_factors = np.log(probabilities[kept, draws] / (maximum * COMPLETIONS_PER_ROW))
    log_factors += log_normalizers[kept] + 0.5 * (normal[kept, draws] ** 2).sum(axis=1)
    row_errors = errors[kept] if dataset.summary.has_errors else errors[:1]
    completed = _create_error_dataset(points[kept, draws], row_errors, dataset.n_threads)
    groups, weights = (is_dependent.cumsum() - 1)[kept], weights[is_dependent]
    incomplete_rows = take_rows(rows, np.flatnonzero(is_dependent), weights)
    return incomplete_rows, ImportanceSample(completed, log_factors, groups, weights)
