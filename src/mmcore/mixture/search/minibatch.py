"""Stepwise EM on minibatches (Cappé and Moulines, 2009), which starts a large model.

A pass over the rows makes tens of noisy updates. It gains far more than one update on all the rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np

from mmcore.mixture.attributes import count_parameters
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.e_step.accumulate import accumulate_statistics
from mmcore.mixture.initialization.subsample import draw_subsample
from mmcore.mixture.m_step.update import blend_statistics
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.problem import FitProblem
from mmcore.mixture.search.reseeding import ReseedingMStep
from mmcore.mixture.settings import SETTINGS

MAX_SAMPLE_VALUES = 2**21


def count_model_parameters(problem: FitProblem) -> int:
    """Return the number of free parameters."""
    objective, d = problem.objective, problem.dataset.n_features
    return count_parameters(objective.n_components, d, objective.covariance_type)


def is_large_model(problem: FitProblem) -> bool:
    """Return whether the model has many parameters, and exact rows for several minibatches."""
    n_rows = problem.dataset.summary.effective_row_count
    n_parameters = count_model_parameters(problem)
    return (
        problem.dataset.is_exact
        and problem.objective.n_components > 1
        and problem.objective.covariance_prior == "auto"
        and n_parameters >= SETTINGS.min_large_parameters
        and n_rows * n_parameters >= SETTINGS.min_large_products
        and n_rows >= 4 * _get_min_batch_rows(problem)
    )


def run_minibatch_em(problem: FitProblem, parameters: MixtureParameters) -> MixtureParameters:
    """Return `parameters` after updates with a constant and then decreasing step size."""
    n_rows, k = problem.dataset.summary.effective_row_count, problem.objective.n_components
    min_batch_rows = _get_min_batch_rows(problem)
    total_rows = SETTINGS.minibatch_passes * n_rows
    n_batches = min(int(total_rows / min_batch_rows), SETTINGS.max_minibatches)
    batch_rows = int(min(total_rows / n_batches, 4 * min_batch_rows))
    n_constant = int(SETTINGS.constant_step_fraction * n_batches)
    min_weight = SETTINGS.min_minibatch_rows / batch_rows
    reseeder = ReseedingMStep(problem.unit_m_step, min_weight, budget=k, min_isolation=1)
    # EM can't raise a weight of 0.
    parameters = replace(parameters, weights=0.99 * parameters.weights + 0.01 / k)
    for index, batch in enumerate(islice(_generate_batches(problem, batch_rows), n_batches)):
        # Each component has the same inertia in rows, so that a light one takes smaller steps.
        inertia = SETTINGS.minibatch_inertia + SETTINGS.inertia_growth * max(0, index - n_constant)
        statistics = accumulate_statistics(batch, parameters)
        old_counts = np.full(k, inertia * n_rows / k)
        blended = blend_statistics(parameters, statistics, n_rows / len(batch), old_counts)
        updated = problem.unit_m_step.update(parameters, blended).parameters
        steps = 1 / (1 + inertia / np.minimum(k * parameters.weights, 1))
        weights = parameters.weights + steps * (statistics.counts / len(batch) - parameters.weights)
        parameters = replace(updated, weights=weights / weights.sum())
        if index < n_constant and (index + 1) % SETTINGS.reseeding_interval == 0:
            parameters = reseeder.reseed_components(parameters)
    return parameters


def _get_min_batch_rows(problem: FitProblem) -> int:
    rows_per_component = SETTINGS.minibatch_rows_per_component
    if problem.objective.covariance_type == "full":
        feature_rows = SETTINGS.minibatch_rows_per_feature * problem.dataset.n_features
        rows_per_component = max(rows_per_component, feature_rows)
    return max(SETTINGS.min_search_rows, rows_per_component * problem.objective.n_components)


def _generate_batches(problem: FitProblem, batch_rows: int) -> Iterator[Dataset]:
    """Yield unweighted, stratified batches of at least `batch_rows`, indefinitely.

    They are cut from samples of bounded size, since each sample is a pass over a chunked dataset.
    """
    dataset = problem.dataset
    n_rows = dataset.summary.effective_row_count
    max_rows = min(n_rows / 2, MAX_SAMPLE_VALUES / dataset.n_features)
    batches_per_sample = max(1, int(max_rows / batch_rows))
    n_phases = math.ceil(n_rows / (batches_per_sample * batch_rows))
    dtype = np.float32 if dataset.values.dtype == np.float32 else np.float64
    summary = replace(dataset.summary, n_rows=batch_rows, total_weight=batch_rows)
    for index in count():
        phase = (index + 0.5) / n_phases
        subsample = draw_subsample(dataset, batches_per_sample * batch_rows, phase)
        row_indices = np.arange(len(subsample.points)).repeat(subsample.weights.astype(np.intp))
        for offset in range(batches_per_sample):
            values = subsample.points[row_indices[offset::batches_per_sample]]
            values = values.astype(dtype, copy=False)
            yield Dataset(values, n_threads=dataset.n_threads, cached_summary=summary)
