"""Fits of a grid of component counts and covariance types, each started from a neighbor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mmcore._types import Floats
from mmcore.mixture.attributes import count_parameters
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.subsets import iterate_batches
from mmcore.mixture.e_step.accumulate import (
    accumulate_statistics,
    compute_log_likelihood,
    score_rows,
)
from mmcore.mixture.em.loop import run_em
from mmcore.mixture.lattice import Lattice
from mmcore.mixture.m_step.update import MStep
from mmcore.mixture.parameters import MixtureParameters, as_matrices, get_diagonals
from mmcore.mixture.problem import FitProblem
from mmcore.mixture.search import moves
from mmcore.mixture.search.default_start import ScreenedProblem, search_start
from mmcore.mixture.search.local_search import LocalSearch
from mmcore.mixture.settings import SETTINGS

MAX_RESPONSIBILITIES = 2**20  # in memory at once
MAX_CONTENDER_UPDATES = 100
MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_COMPONENT = 1024, 64


class Structure(NamedTuple):
    """One cell of the grid."""

    covariance_type: str
    n_components: int


class Candidate(NamedTuple):
    """The best fit so far of one structure, with its scores on all the rows."""

    parameters: MixtureParameters
    log_likelihood: float
    value: float  # of the criterion, where lower is better; infinite for a degenerate fit


@dataclass
class CandidateGrid:
    """Grows one mixture by splits on a sample, and then refines around the best fit."""

    screened: ScreenedProblem  # with the objective of the largest component count
    counts: Sequence[int]  # ascending
    covariance_types: Sequence[str]
    criterion: str  # "bic", "aic" or "icl"
    candidates: dict[Structure, Candidate] = field(default_factory=dict)
    outlier_problem: ScreenedProblem | None = None  # if a search revealed further outliers

    def __post_init__(self) -> None:
        problem = self.screened.problem
        self.dataset, k, d = problem.dataset, self.counts[-1], problem.dataset.n_features
        n_parameters = max(count_parameters(k, d, name) for name in self.covariance_types)
        size = max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_COMPONENT * k, 2 * n_parameters)
        size *= 4 if self.dataset.summary.has_errors else 1  # a noisy row is less informative
        self._subsample = replace(problem.initializer, max_sample_size=size).kmeans_subsample
        self._sample = problem.create_sample(self._subsample)
        self._is_sample_complete = self._subsample.has_all_rows and problem.row_weight == 1
        self._searches: dict[Structure, LocalSearch] = {}
        self._searched: set[Structure] = set()
        self._lattice = Lattice.create(problem)

    def compute_log_likelihood(self, dataset: Dataset, parameters: MixtureParameters) -> float:
        """Return the log-likelihood, normalized over the levels of any discrete features."""
        log_mass = self._lattice.compute_log_mass(parameters) if self._lattice else 0
        return compute_log_likelihood(dataset, parameters) - dataset.summary.total_weight * log_mass

    def get_best(self) -> Structure:
        """Return the structure with the lowest criterion, or the first of those that tie."""
        total_weight = self.dataset.summary.total_weight
        return min(self.candidates, key=lambda s: round(self.candidates[s].value / total_weight, 9))

    def create_problem(self, structure: Structure) -> FitProblem:
        """Return the problem of one structure."""
        problem = self.screened.problem
        return replace(problem, objective=problem.objective._replace(**structure._asdict()))

    def fit_all(self) -> None:
        """Fit every structure, and refine the neighbors of the best until it stays the best."""
        self._grow_path()
        refined: set[Structure] = set()
        while (best := self.get_best()) not in refined:
            covariance_type, k = best
            for name in self.covariance_types:
                if name != covariance_type and k > 1:
                    self._try_start(Structure(name, k), self.candidates[best].parameters)
            self._try_merge(best, self.covariance_types)
            if self.get_best() == best:
                # A search with one more component finds missed clusters, and a merge returns here.
                larger = Structure(covariance_type, next((n for n in self.counts if n > k), k))
                self.search_structure(larger)
                if larger.n_components == k + 1:
                    self._try_merge(larger, [covariance_type])
                else:
                    self.search_structure(best)
                refined.add(best)

    def search_structure(self, structure: Structure) -> None:
        """Run the search of a default fit for `structure`, unless that has been done."""
        if structure in self._searched:
            return
        self._searched.add(structure)
        screened = self.screened._replace(problem=self.create_problem(structure))
        searched, start = search_start(screened)
        if len(searched.outlier_indices) > len(screened.outlier_indices):
            self.outlier_problem = searched
        self._record(structure, start, MAX_CONTENDER_UPDATES)

    def replace_candidate(self, structure: Structure, parameters: MixtureParameters) -> None:
        """Score `parameters` as they are, in place of the fit of `structure`."""
        del self.candidates[structure]
        self._record(structure, parameters, 0)

    def _grow_path(self) -> None:
        """Start each count by splitting the best fit of the previous count."""
        parameters, leader, best_value = self._create_root(), self.covariance_types[0], math.inf
        for k in self.counts:
            while True:
                search = self._get_search(Structure(leader, min(k, 2 * len(parameters.weights))))
                parameters = self._split_components(self._convert(parameters, search), search)
                if search.n_components == k:
                    break
                parameters = search.run_updates(
                    parameters, SETTINGS.screening_iterations
                ).parameters
            fits = {leader: self._run_on_sample(Structure(leader, k), parameters, best_value)}
            fits |= self._derive_other_types(leader, fits[leader].parameters)
            if (name := min(fits, key=lambda name: round(fits[name].value, 4))) != leader:
                leader = name
                fits[name] = self._run_on_sample(
                    Structure(name, k), fits[name].parameters, best_value
                )
            parameters, best_value = fits[leader].parameters, min(best_value, fits[leader].value)
            for name in self.covariance_types:
                if self._is_sample_complete:
                    self._store(Structure(name, k), *fits[name][:2])
                else:
                    self._record(Structure(name, k), fits[name].parameters, 1)

    def _run_on_sample(
        self, structure: Structure, start: MixtureParameters, best_value: float
    ) -> Candidate:
        """Run EM for as long as the criterion on the sample could get below `best_value`."""
        search = self._get_search(structure)
        target = (self._compute_penalty(structure, search.n_rows) - best_value) / 2
        result = search.run_updates(start, SETTINGS.max_trial_iterations, target)
        return self._score_on_sample(structure, result.parameters)

    def _derive_other_types(
        self, leader: str, parameters: MixtureParameters
    ) -> dict[str, Candidate]:
        """Return the M step of each other covariance type, from one E step of `parameters`."""
        k, fits = len(parameters.weights), {}
        names = [name for name in self.covariance_types if name != leader]
        if {"full", "tied"}.intersection(names):
            parameters = replace(parameters, covariances=as_matrices(parameters.covariances))
        if names:
            statistics = accumulate_statistics(self._sample, parameters)
        for name in names:
            search = self._get_search(Structure(name, k))
            current, moments = self._convert(parameters, search), statistics
            if not current.is_full:
                moments = moments._replace(second_order=get_diagonals(moments.second_order))
            updated = search.m_step.update(current, moments).parameters
            fits[name] = self._score_on_sample(Structure(name, k), updated)
        return fits

    def _score_on_sample(self, structure: Structure, parameters: MixtureParameters) -> Candidate:
        log_likelihood = self.compute_log_likelihood(self._sample, parameters)
        penalty = self._compute_penalty(structure, self._sample.summary.total_weight)
        is_degenerate = self._is_degenerate(structure, parameters.weights)
        return Candidate(
            parameters, log_likelihood, math.inf if is_degenerate else penalty - 2 * log_likelihood
        )

    def _create_root(self) -> MixtureParameters:
        """Return one diagonal Gaussian with the moments of the sample."""
        points, weights = self._subsample.points, self._subsample.weights
        mean = np.average(points, axis=0, weights=weights)
        variances = np.average((points - mean) ** 2, axis=0, weights=weights)
        variances += self._subsample.variance_floor
        return MixtureParameters(np.ones(1), mean[None], variances[None], self.dataset.n_threads)

    def _get_search(self, structure: Structure) -> LocalSearch:
        if structure not in self._searches:
            m_step, points = self.create_problem(structure).unit_m_step, self._subsample.points
            self._searches[structure] = LocalSearch(
                self._sample, points, m_step, structure.n_components
            )
        return self._searches[structure]

    def _convert(self, parameters: MixtureParameters, search: LocalSearch) -> MixtureParameters:
        """Return `parameters` with matrices or variances, as `search` needs."""
        is_full = search.m_step.covariance_type in ("full", "tied")
        if is_full == parameters.is_full:
            return parameters
        covariances = (as_matrices if is_full else get_diagonals)(parameters.covariances)
        return replace(parameters, covariances=np.ascontiguousarray(covariances))

    def _split_components(
        self, parameters: MixtureParameters, search: LocalSearch
    ) -> MixtureParameters:
        """Bisect the components whose children gain most, up to the count of `search`."""
        k, m_step = len(parameters.weights), search.m_step
        if search.n_components == k:
            return parameters
        posterior = moves.compute_posterior(self._sample, parameters)
        children = moves.bisect_components(
            parameters, search.points, search.weights, posterior.labels
        )
        children = m_step.constrain(children, children).parameters
        if search.n_components == 2 * k:
            return children
        children = m_step.update(children, accumulate_statistics(self._sample, children))[0]
        weights = np.maximum(children.weights, 1e-300).reshape(2, k)
        children = replace(
            children, weights=(weights * parameters.weights / weights.sum(0)).ravel()
        )
        indices = np.arange(k)
        removed, added = (
            np.column_stack([indices, np.full(k, -1)]),
            np.column_stack([indices, indices + k]),
        )
        gains = moves.predict_gains(self._sample, posterior, children, removed, added)
        gains[(weights < search.min_weight).any(axis=0)] -= search.starvation_penalty
        parents = (-gains.round(4)).argsort(kind="stable")[: search.n_components - k]
        indices[parents] += k
        pool = moves.concatenate_components(parameters, children)
        return moves.take_components(pool, np.append(indices, parents + 2 * k))

    def _try_merge(self, structure: Structure, covariance_types: Sequence[str]) -> None:
        """Start the given types from the fit of `structure`, with its most similar pair merged."""
        parameters, k = self.candidates[structure].parameters, structure.n_components
        if k - 1 not in self.counts or k == 2:
            return
        posterior = moves.compute_posterior(self._sample, parameters)
        pairs = moves.select_merge_pairs(parameters, posterior.responsibilities)
        merged = moves.merge_components(
            parameters, pairs, is_tied=structure.covariance_type == "tied"
        )
        added = np.column_stack([np.arange(len(pairs)), np.full(len(pairs), -1)])
        index = moves.predict_gains(self._sample, posterior, merged, pairs, added).round(4).argmax()
        indices = np.append(np.delete(np.arange(k), pairs[index]), k + index)
        start = moves.take_components(moves.concatenate_components(parameters, merged), indices)
        for covariance_type in covariance_types:
            self._try_start(Structure(covariance_type, k - 1), start)

    def _try_start(self, structure: Structure, start: MixtureParameters) -> None:
        """Run EM from a neighbor's fit, for as long as it could become the best."""
        search, total_weight = self._get_search(structure), self.dataset.summary.total_weight
        best = self.candidates[self.get_best()]
        required_gain = (self._compute_penalty(structure, total_weight) - best.value) / 2
        required_gain = (required_gain - best.log_likelihood) * search.n_rows / total_weight
        target = compute_log_likelihood(self._sample, best.parameters) + required_gain
        # The first update also imposes the covariance type.
        start = self._convert(start, search)
        start = search.m_step.update(start, accumulate_statistics(self._sample, start)).parameters
        result = search.run_updates(start, SETTINGS.max_trial_iterations, target)
        if self._is_sample_complete:
            self._record(structure, result.parameters, 0)
        elif result.history[-1] > target - 3 * math.sqrt(abs(required_gain) + 4):  # sampling error
            self._record(structure, result.parameters, MAX_CONTENDER_UPDATES)

    def _record(
        self,
        structure: Structure,
        parameters: MixtureParameters,
        max_iter: int,
    ) -> None:
        """Score a fit on all the rows, after at most `max_iter` updates on them."""
        dataset = self.dataset
        if max_iter:
            m_step: MStep = self._get_search(structure).m_step
            if self.screened.problem.row_weight != 1:
                m_step = self.create_problem(structure).m_step
            parameters = run_em(dataset, parameters, m_step, tol=None, max_iter=max_iter)[0]
        self._store(structure, parameters, self.compute_log_likelihood(dataset, parameters))

    def _store(
        self, structure: Structure, parameters: MixtureParameters, log_likelihood: float
    ) -> None:
        """Compute the criterion of a fit, and keep the fit if it is the best of its structure."""
        dataset = self.dataset
        value = self._compute_penalty(structure, dataset.summary.total_weight) - 2 * log_likelihood
        if self._is_degenerate(structure, parameters.weights):
            value = math.inf
        elif self.criterion == "icl":
            value -= 2 * dataset.map_reduce(partial(_sum_log_confidences, parameters))
        if structure not in self.candidates or value < self.candidates[structure].value:
            self.candidates[structure] = Candidate(parameters, log_likelihood, value)

    def _is_degenerate(self, structure: Structure, weights: Floats) -> bool:
        """Return whether a covariance has too few rows, so that its likelihood has no maximum."""
        n_rows, d = self.dataset.summary.effective_row_count, self.dataset.n_features
        if structure.covariance_type == "tied":
            return bool(n_rows < d + 2 * len(weights) - 1 or weights.min() * n_rows < 0.5)
        min_rows = d + 1 if structure.covariance_type == "full" else 2
        return bool(weights.min() * n_rows < min_rows + 0.5 * (len(weights) > 1))

    def _compute_penalty(self, structure: Structure, total_weight: float) -> float:
        covariance_type, k = structure
        n_parameters = count_parameters(k, self.dataset.n_features, covariance_type)
        return n_parameters * (2 if self.criterion == "aic" else math.log(total_weight))


def _sum_log_confidences(parameters: MixtureParameters, chunk: Dataset) -> float:
    """Return the weighted sum of the log of each row's largest responsibility."""
    total = 0.0
    for batch in iterate_batches(chunk, max(1, MAX_RESPONSIBILITIES // len(parameters.weights))):
        logs = np.log(score_rows(batch, parameters, "responsibilities")[0].max(axis=1))
        total += float((logs if batch.weights is None else logs * batch.weights).sum())
    return total
