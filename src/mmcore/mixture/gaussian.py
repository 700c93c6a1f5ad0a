"""The Gaussian mixture estimator: its hyperparameters and ``fit``."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Floats, Indices
from mmcore._validation import check_non_negative
from mmcore.mixture.base import RandomStateLike, create_generator
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.diagnostics import (
    check_error_scale,
    warn_about_fit,
    warn_about_outliers,
)
from mmcore.mixture.em.loop import EMResult
from mmcore.mixture.initialization.initializer import Initializer
from mmcore.mixture.initialization.user_parameters import (
    PARAMETER_NAMES,
    count_fixed_components,
    parse_fixed_masks,
    parse_initial_parameters,
    parse_variance_floor,
)
from mmcore.mixture.m_step.update import FixedMasks
from mmcore.mixture.options import check_em_options
from mmcore.mixture.parameters import MixtureParameters, NotPositiveDefiniteError
from mmcore.mixture.problem import FitProblem, Objective
from mmcore.mixture.progress import display_progress
from mmcore.mixture.search.default_start import ScreenedProblem, screen_outliers, search_start
from mmcore.mixture.search.final_run import compute_objective, run_final_em
from mmcore.mixture.selection_fit import fit_population
from mmcore.mixture.selection_function import SelectionFunction, check_selection
from mmcore.mixture.stepwise import StepwiseMixture

_OBSERVATION_METADATA = ("error_covariance", "projection")
MIN_SEARCH_ITERATIONS = 20  # a smaller max_iter asks for a quick fit, which skips the search


class GaussianMixture(StepwiseMixture):
    """A Gaussian mixture, fitted by EM to rows that may have known errors or missing values.

    Parameters
    ----------
    n_components : int, default 1
    covariance_type : {"full", "tied", "diag", "spherical"}, default "full"
    tol : float or "auto", default "auto"
        A number stops the fit when the mean log-likelihood changes by less; 0 makes exactly
        `max_iter` plain updates. "auto" stops when the estimated remaining gain is small.
    reg_covar : float or "auto", default "auto"
        A number is added to every variance, in the squared units of the data. "auto" adds
        nothing, and keeps covariances above a floor that follows each feature's own scale.
    covariance_prior : "auto", float or None, default "auto"
        "auto" draws each covariance weakly towards the typical one, keeps it above what the
        resolution and the errors of the data can determine, and leaves gross outliers out. It has
        no effect on the updates if `reg_covar` is a number or `tol` is 0. A number is the prior's
        weight in rows, without the floors or the outlier test. None is maximum likelihood from a
        single start.
    variance_floor : float or array_like of shape (n_features,), optional
        The smallest variance of a component along each feature, in the squared units of the data.
    max_iter : int, default 1000
        The maximum number of EM updates for each initialization.
    n_init : int, default 1
        The number of initializations; the fit with the highest objective is kept. With "vq", all
        but the first use "kmeans".
    init_params : {"vq", "kmeans", "k-means++", "random", "random_from_data"}, default "vq"
        The initialization method. "vq" is deterministic vector quantization by cluster splitting,
        followed by a search among the optima unless `covariance_prior` is None or `tol` is 0.
    weights_init : array_like of shape (n_components,), optional
    means_init : array_like of shape (n_components, n_features), optional
    precisions_init, covariances_init : array_like, optional
        One or the other, in the shape of `covariances_`.
    fixed_weights, fixed_means, fixed_covariances : array_like or bool, optional
        The components whose initial value is not updated: indices, a mask, or True for all.
    random_state : int, Generator or RandomState, optional
        For random initializations and for `sample`. None uses NumPy's global random state.
    warm_start : bool, default False
        Continue from the previous fit.
    verbose : int, default 0
        Above 0, show a progress bar.
    verbose_interval : int, default 10
        With `verbose` above 1, also print the log-likelihood at this interval, in updates.
    n_threads : int, optional
        By default, all that OpenMP, the CPU affinity and the container allow. For Dask arrays it
        is the threads of each task, and 1 by default. Results don't depend on it.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
    means_ : ndarray of shape (n_components, n_features)
    covariances_, precisions_, precisions_cholesky_ : ndarray
        Of shape (n_components, n_features, n_features) if full, (n_features, n_features) if tied,
        (n_components, n_features) if diag, and (n_components,) if spherical.
    converged_ : bool
    n_iter_ : int
        The number of updates on all the rows, after the search.
    log_likelihood_history_ : ndarray of shape (n_iter_,)
        The total log-likelihood before each update, without the prior and the outliers.
    lower_bounds_, lower_bound_ : ndarray of shape (n_iter_,), and float
        That history per unit of weight, and its last value.
    n_parameters_ : int
        The free parameters, as counted by `bic` and `aic`.
    outlier_indices_ : ndarray of shape (n_outliers,)
        The rows that were left out of the fit as gross outliers, in ascending order.
        After `partial_fit`, they index the last batch, or the first rows while those are refitted.
    n_samples_seen_ : float
        The total weight of the fitted rows, over all calls of `partial_fit`.
    observed_fraction_ : float
        Only after a fit with `selection`: the estimated fraction of the population that is in `X`.
    fitted_with_errors_ : bool
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only where `X` had columns named by strings.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> noisy = rng.normal(0, 1, (50_000, 1)) + rng.normal(0, 2, (50_000, 1))
    >>> GaussianMixture().fit(noisy, error_covariance=4.0).covariances_.round(1)
    array([[[1.]]])
    """

    _metadata: ClassVar = {
        **dict.fromkeys(("fit", "score"), (*_OBSERVATION_METADATA, "sample_weight", "selection")),
        "partial_fit": (*_OBSERVATION_METADATA, "sample_weight"),
        **dict.fromkeys(("predict", "predict_proba"), _OBSERVATION_METADATA),
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        covariance_prior: float | str | None = "auto",
        variance_floor: ArrayLike | None = None,
        max_iter: int = 1000,
        n_init: int = 1,
        init_params: str = "vq",
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        covariances_init: ArrayLike | None = None,
        fixed_weights: ArrayLike | None = None,
        fixed_means: ArrayLike | None = None,
        fixed_covariances: ArrayLike | None = None,
        random_state: RandomStateLike = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        n_threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.covariance_prior = covariance_prior
        self.variance_floor = variance_floor
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.covariances_init = covariances_init
        self.fixed_weights = fixed_weights
        self.fixed_means = fixed_means
        self.fixed_covariances = fixed_covariances
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.n_threads = n_threads

    def fit(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
        selection: SelectionFunction | None = None,
    ) -> Self:
        """Fit the mixture of the noise-free rows. On failure, the previous fit is unchanged.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            The rows, which may be memory-mapped or a Dask array. NaN is a missing value.
        y : ignored
        error_covariance : array_like or float, optional
            In the squared units of `X`: variances of shape (n_samples, n_features), matrices of
            shape (n_samples, n_features, n_features), or a scalar variance. A leading axis of 1
            is broadcast over the rows. An infinite variance marks a missing value.
        projection : array_like of shape (n_samples or 1, n_observed, n_features), optional
            The observation matrix of each row. `X` and the errors then have `n_observed`
            in place of `n_features`.
        sample_weight : array_like of shape (n_samples,), optional
            Frequency weights.
        selection : callable, optional
            Maps an array of any measured rows, errors included, to the probability that each would
            be in `X`. The mixture then describes the population before selection.
        """
        self._check_parameters()
        dataset = create_dataset(X, error_covariance, projection, sample_weight, self.n_threads)
        if len(dataset) < self.n_components:
            raise ValueError(
                f"n_components is {self.n_components}, but X has only n_samples = {len(dataset)}"
            )
        feature_name_source = X if projection is None else None  # projected columns aren't features
        is_warm_start = self.warm_start and self.__sklearn_is_fitted__()
        if is_warm_start:
            initial = self._get_warm_start_parameters(feature_name_source, dataset.n_features)
        else:
            initial = parse_initial_parameters(self, dataset.n_features)
        fixed = parse_fixed_masks(self, initial)
        dataset = dataset.validate_values()
        if selection is not None:
            check_selection(dataset, selection)
        has_errors = dataset.summary.has_errors
        objective = self._create_objective(dataset.n_features, fixed, bool(initial), is_warm_start)
        screened = ScreenedProblem(FitProblem.create(dataset, objective), np.empty(0, np.intp))
        if objective.covariance_prior == "auto":
            screened = screen_outliers(screened.problem)
        if has_errors and selection is None and len(initial) < len(PARAMETER_NAMES):
            subsample = screened.problem.lazy_subsample.scale_subsample
            check_error_scale(subsample.dataset, warn_only=self.reg_covar != "auto")
        screened, starts = self._create_starts(screened, initial)
        problem = screened.problem
        previous_lower_bound = vars(self).get("lower_bound_") if is_warm_start else None
        results = [self._run_em(screened, start, previous_lower_bound) for start in starts]
        best = results[0]
        if len(results) > 1:
            best = max(results, key=lambda result: compute_objective(problem, result))
        if selection is not None:
            starts = starts if initial else [result.parameters for result in results]
            tol = None if self.tol == "auto" else float(self.tol)
            best, observed_fraction = fit_population(
                problem, selection, best.parameters, starts, tol=tol, max_iter=self.max_iter
            )

        warn_about_outliers(screened.outlier_indices)
        warn_about_fit(best, problem.m_step, max_iter=self.max_iter if self.tol != 0 else 0)
        self._set_result(screened, best, feature_name_source)
        self._record_unrouted_arguments(
            error_covariance=has_errors,
            projection=projection is not None,
            selection=selection is not None,
        )
        if selection is not None:
            self.observed_fraction_ = observed_fraction
        return self

    def fit_predict(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
        selection: SelectionFunction | None = None,
    ) -> Indices:
        """Fit, and return each row's most probable component. The arguments are `fit`'s."""
        metadata = {"error_covariance": error_covariance, "projection": projection}
        self.fit(X, sample_weight=sample_weight, selection=selection, **metadata)
        return self.predict(X, **metadata)

    def _set_result(
        self, screened: ScreenedProblem, best: EMResult, feature_name_source: object
    ) -> None:
        """Set the fitted attributes."""
        problem, summary = screened.problem, screened.problem.dataset.summary
        self._set_parameters(
            best.parameters,
            self.covariance_type,
            feature_name_source,
            with_errors=summary.has_errors,
            fixed_counts=[int(mask.sum()) for mask in problem.objective.fixed or ()],
        )
        self.outlier_indices_ = screened.outlier_indices
        self.n_samples_seen_ = float(summary.total_weight)
        self.converged_, self.n_iter_ = best.converged, len(best.history)
        self.log_likelihood_history_ = np.array(best.history)
        self.lower_bounds_ = self.log_likelihood_history_ / summary.total_weight
        self.lower_bound_ = float(self.lower_bounds_[-1]) if best.history else -np.inf

    def _check_parameters(self) -> None:
        check_em_options(self)
        prior = self.covariance_prior
        if prior is not None and (not isinstance(prior, str) or prior != "auto"):
            check_non_negative(prior, "covariance_prior, unless 'auto' or None,")

    def _count_fixed_components(self, parameters: MixtureParameters) -> list[int]:
        return count_fixed_components(self, parameters)

    def _get_warm_start_parameters(self, X: object, n_features: int) -> dict[str, Floats]:
        """Return the fitted parameters by name, after checking that they suit this fit."""
        self._check_warm_start(X, n_features)
        previous = self._get_parameters()
        return {name: getattr(previous, name) for name in PARAMETER_NAMES}

    def _create_objective(
        self,
        n_features: int,
        fixed: FixedMasks | None,
        has_initial_values: bool,
        is_warm_start: bool,
    ) -> Objective:
        reg_covar = None if self.reg_covar == "auto" else float(self.reg_covar)
        prior = self.covariance_prior
        if prior == "auto" and (reg_covar is not None or self.tol == 0):
            prior = None
        return Objective(
            self.n_components,
            self.covariance_type,
            reg_covar,
            prior,
            parse_variance_floor(self.variance_floor, n_features),
            fixed,
            may_share_features=is_warm_start or not has_initial_values,
            keeps_start=has_initial_values,
            adds_reg_covar_once=self.tol != 0,
        )

    def _create_starts(
        self, screened: ScreenedProblem, initial: dict[str, Any]
    ) -> tuple[ScreenedProblem, list[MixtureParameters]]:
        """Return the starts, and the problem without the outliers that the search revealed."""
        searched = None
        if (
            self.init_params == "vq"
            and not initial
            and self.covariance_prior is not None
            and self.tol != 0
            and self.max_iter >= MIN_SEARCH_ITERATIONS
        ):
            screened, searched = search_start(screened)
        initializer = screened.problem.initializer
        return screened, list(self._generate_initializations(initializer, initial, searched))

    def _generate_initializations(
        self, initializer: Initializer, initial: dict[str, Any], searched: MixtureParameters | None
    ) -> Iterator[MixtureParameters]:
        """Yield the starting parameters of each EM run. Those in `initial` take precedence."""
        if len(initial) == len(PARAMETER_NAMES):
            yield MixtureParameters(**initial)
        elif "means" in initial:
            yield replace(initializer.initialize_from_means(initial["means"]), **initial)
        else:
            uses_vq = self.init_params == "vq"
            if uses_vq:
                yield searched or replace(initializer.initialize_by_vq(), **initial)
            if n_random := self.n_init - uses_vq:
                rng = create_generator(self.random_state)
                method = "kmeans" if uses_vq else self.init_params
                for _ in range(n_random):
                    yield replace(initializer.initialize_randomly(method, rng), **initial)

    def _run_em(
        self,
        screened: ScreenedProblem,
        parameters: MixtureParameters,
        previous_lower_bound: float | None,
    ) -> EMResult:
        # VQ has already made the best splits, so only other initializations are split again.
        initial = (self.means_init, self.precisions_init, self.covariances_init)
        may_resplit = self.init_params != "vq" or any(value is not None for value in initial)
        n_updates = self.max_iter if self.tol == 0 else None
        try:
            with display_progress(self.verbose, self.verbose_interval, n_updates) as callback:
                return run_final_em(
                    screened.problem,
                    parameters,
                    tol=None if self.tol == "auto" else float(self.tol),
                    max_iter=self.max_iter,
                    previous_lower_bound=previous_lower_bound,
                    may_resplit=may_resplit,
                    used_minibatches=screened.used_minibatches and self.n_init == 1,
                    callback=callback,
                )
        except NotPositiveDefiniteError as error:
            raise ValueError(
                f"EM produced a singular covariance: {error}. "
                "Leave reg_covar at 'auto', or increase it"
            ) from None
