"""A deterministic search among the optima of EM on a sample, by starts and by moves."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Floats
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.em.convergence import EXACT_CRITERION
from mmcore.mixture.em.loop import EMResult, run_em
from mmcore.mixture.m_step.regularized import RegularizedMStep
from mmcore.mixture.parameters import MixtureParameters
from mmcore.mixture.search import moves
from mmcore.mixture.search.moves import Move
from mmcore.mixture.search.outliers import (
    compute_distances,
    get_far_distance,
    get_min_cluster_rows,
)
from mmcore.mixture.settings import SETTINGS


def count_plain_iterations(n_rows: float, parameters: MixtureParameters) -> int:
    """Return after how many updates SQUAREM repays its overhead: sooner if they are expensive."""
    row_cost = parameters.covariances.size + 16 * len(parameters.weights)
    return 3 if n_rows * row_cost > 1e6 else 12


class _TrialCriterion(NamedTuple):
    """Stops at convergence, or as soon as the recent gains can't reach `target`."""

    target: float  # per row

    def has_converged(self, lower_bounds: list[float]) -> bool:
        if len(lower_bounds) < 2:
            return False
        gain = abs(lower_bounds[-1] - lower_bounds[-2])
        is_hopeless = (
            len(lower_bounds) > 2 and lower_bounds[-1] + SETTINGS.trial_horizon * gain < self.target
        )
        return is_hopeless or EXACT_CRITERION.has_converged(lower_bounds)


@dataclass(frozen=True)
class LocalSearch:
    """Maximizes the objective of `m_step` on an in-memory sample whose weights count rows."""

    sample: Dataset
    points: Floats  # (m, d): the same rows, complete and in the model's space
    m_step: RegularizedMStep
    n_components: int

    @cached_property
    def weights(self) -> Floats:
        """The rows' weights."""
        return np.ones(len(self.sample)) if self.sample.weights is None else self.sample.weights

    @cached_property
    def n_rows(self) -> float:
        """The total weight."""
        return self.sample.summary.total_weight

    @cached_property
    def min_weight(self) -> float:
        """The mixture weight below which a component is starved."""
        return min(get_min_cluster_rows(self.n_rows) / self.n_rows, 0.2 / self.n_components)

    @cached_property
    def starvation_penalty(self) -> float:
        """What a starved component must add to the log-likelihood."""
        return SETTINGS.starvation_penalty * (self.sample.n_features + 2)

    def run_updates(
        self, parameters: MixtureParameters, max_iter: int, target: float = -np.inf
    ) -> EMResult:
        """Run EM while it can reach `target`. The objective is reduced for starved components."""
        result = run_em(
            self.sample,
            parameters,
            self.m_step,
            tol=None,
            max_iter=max_iter,
            criterion=_TrialCriterion(target / self.n_rows),
            accelerate=True,
            n_plain_iterations=count_plain_iterations(self.n_rows, parameters),
        )
        n_starved = int(np.count_nonzero(result.parameters.weights < self.min_weight))
        return result._replace(objective=result.objective - n_starved * self.starvation_penalty)

    def select_start(
        self, starts: Iterable[MixtureParameters], further_starts: Iterable[MixtureParameters]
    ) -> EMResult:
        """Return the best optimum from `starts`, and from `further_starts` if those disagree."""
        results = self.screen_starts(starts)
        has_agreement = len(results) > 1 or results[0].converged
        is_settled = has_agreement and self._are_equivalent(results[0], results[-1])
        if not is_settled and self.n_components <= SETTINGS.max_restart_components:
            results += self.screen_starts(further_starts)
            results.sort(key=self._get_sort_key)
        best = results[0]
        if not best.converged:
            best = self.run_updates(best.parameters, SETTINGS.max_trial_iterations)
        for previous, result in pairwise(results):
            if result.converged or self._are_equivalent(previous, result):
                continue
            last_gain = abs(result.history[-1] - result.history[-2])
            if result.objective + SETTINGS.trial_horizon * last_gain > best.objective:
                best = self._run_trial(result.parameters, best) or best
        return best

    def screen_starts(self, starts: Iterable[MixtureParameters]) -> list[EMResult]:
        """Return the starts after a few updates, with the best first."""
        results = [
            self.run_updates(self.m_step.constrain(start, start)[0], SETTINGS.screening_iterations)
            for start in starts
        ]
        return sorted(results, key=self._get_sort_key)

    def _get_sort_key(self, result: EMResult) -> float:
        # Rounded, so that rounding error doesn't break ties between equivalent starts.
        return -round(result.objective / self.n_rows, 6)

    def _are_equivalent(self, first: EMResult, second: EMResult) -> bool:
        return abs(first.objective - second.objective) < SETTINGS.min_move_gain * self.n_rows

    def improve(self, best: EMResult, max_failures: int) -> EMResult:
        """Apply moves until none is predicted to gain, and `max_failures` others have failed."""
        for _ in range(SETTINGS.max_search_rounds):
            proposals = self._generate_proposals(best.parameters, max_failures)
            trials = (self._run_trial(proposal, best) for proposal in proposals)
            if (improved := next(filter(None, trials), None)) is None:
                break
            best = improved
        return best

    def _run_trial(self, parameters: MixtureParameters, best: EMResult) -> EMResult | None:
        """Return the optimum from `parameters`, if it is significantly better than `best`."""
        min_gain = min(SETTINGS.min_move_gain * self.n_rows, SETTINGS.max_required_gain)
        target = best.objective + min_gain
        result = self.run_updates(parameters, SETTINGS.max_trial_iterations, target)
        return result if result.objective > target else None

    def _generate_proposals(
        self, parameters: MixtureParameters, max_failures: int
    ) -> Iterator[MixtureParameters]:
        """Yield all compatible moves that should gain at once, and then the best single moves."""
        candidates, ranked = self._rank_moves(parameters)
        pool = moves.concatenate_components(parameters, candidates)
        compatible: list[Move] = []
        used_indices: set[int] = set()
        for move in ranked:
            keys = {*move.indices, *(-1 - index for index in move.candidate_indices)}
            if move.gain > 0 and used_indices.isdisjoint(keys):
                compatible.append(move)
                used_indices |= keys
        if len(compatible) > 1:
            yield self._apply_moves(pool, compatible)
        for move in ranked[: max(max_failures, bool(compatible))]:
            # EM can make up for a predicted loss, unless it is large for the rows that move.
            moved_rows = self.n_rows * parameters.weights[list(move.indices)].sum()
            if move.gain > -SETTINGS.max_predicted_loss * moved_rows:
                yield self._apply_moves(pool, [move])

    def _apply_moves(self, pool: MixtureParameters, selected: list[Move]) -> MixtureParameters:
        """Return the mixture after the moves. `pool` has its components and then the candidates."""
        indices = np.arange(self.n_components)
        for move in selected:
            indices[list(move.indices)] = np.add(move.candidate_indices, self.n_components)
        proposal = moves.take_components(pool, indices)
        return self.m_step.constrain(proposal, proposal).parameters

    def _rank_moves(self, parameters: MixtureParameters) -> tuple[MixtureParameters, list[Move]]:
        """Return candidate components, and the moves that use them by descending gain."""
        k = self.n_components
        posterior = moves.compute_posterior(self.sample, parameters)
        pairs = moves.select_merge_pairs(parameters, posterior.responsibilities)
        groups = [
            moves.merge_components(parameters, pairs, is_tied=self.m_step.covariance_type == "tied")
        ]
        n_pairs = len(pairs)
        removed, added = pairs.tolist(), [(index, -1) for index in range(n_pairs)]
        if k > 2:
            groups.append(self._fit_children(parameters, posterior))
            removed += [(index, -1) for index in range(k)]
            added += [(n_pairs + index, n_pairs + k + index) for index in range(k)]
        if (births := self._seed_far_rows(parameters)) is not None:
            first = sum(len(group.weights) for group in groups)
            groups.append(births)
            removed += [(-1, -1)] * len(births.weights)
            added += [(first + index, -1) for index in range(len(births.weights))]
        candidates = moves.concatenate_components(*groups)
        candidates = self.m_step.constrain(candidates, candidates).parameters
        removed_indices, added_indices = np.array(removed), np.array(added)
        gains = moves.predict_gains(
            self.sample, posterior, candidates, removed_indices, added_indices
        )
        for mixture, indices, sign in (
            (parameters, removed_indices, 1),
            (candidates, added_indices, -1),
        ):
            weights = np.where(indices < 0, 0, mixture.weights[indices])
            is_starved = (weights < self.min_weight) & (indices >= 0)
            gains += sign * (self.n_rows * weights + self.starvation_penalty * is_starved).sum(
                axis=1
            )

        gains = gains.round(4)  # so that rounding error doesn't break ties
        merges = (-gains[:n_pairs]).argsort(kind="stable")[: 2 * moves.MAX_BIRTHS].tolist()
        additions = (n_pairs + (-gains[n_pairs:]).argsort(kind="stable")).tolist()
        ranked = []
        for addition in additions[: 2 * moves.MAX_BIRTHS]:
            parent, children = removed[addition][0], added[addition]
            for rank, merge in enumerate(merges):
                gain = float(gains[merge] + gains[addition])
                if gain <= 0 and rank > 8:
                    break
                if parent < 0:
                    ranked.append(Move(gain, tuple(removed[merge]), (merge, children[0])))
                elif parent not in removed[merge]:
                    ranked.append(Move(gain, (*removed[merge], parent), (merge, *children)))
        ranked.sort(key=lambda move: -move.gain)
        return candidates, ranked

    def _fit_children(
        self, parameters: MixtureParameters, posterior: moves.Posterior
    ) -> MixtureParameters:
        """Split every component, and refine all the children by a few updates."""
        children = moves.bisect_components(parameters, self.points, self.weights, posterior.labels)
        children = self.m_step.constrain(children, children).parameters
        children = self.run_updates(children, SETTINGS.split_iterations).parameters
        fractions = np.maximum(children.weights, 1e-300).reshape(2, -1)
        fractions /= fractions.sum(axis=0)
        children = replace(children, weights=(fractions * parameters.weights).ravel())
        if self.m_step.covariance_type != "tied":
            return children
        # Each split is credited only with its own reduction of the tied covariance.
        offsets = np.diff(children.means.reshape(2, self.n_components, -1), axis=0)[0]
        offsets *= np.sqrt(parameters.weights)[:, None]
        covariances = moves.split_components(parameters, offsets, fractions[1]).covariances
        return replace(children, covariances=covariances)

    def _seed_far_rows(self, parameters: MixtureParameters) -> MixtureParameters | None:
        distances, _ = compute_distances(self.sample, parameters)
        indices = np.flatnonzero(distances > get_far_distance(self.points.shape[1]) - 1)
        if not len(indices):
            return None
        indices = indices[(-distances[indices]).argsort(kind="stable")]
        fractions = self.weights[indices] / self.n_rows
        return moves.seed_components(parameters, self.points[indices], fractions, self.min_weight)
