"""The variational Bayesian Gaussian mixture: its hyperparameters, ``fit`` and its posterior."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Floats, Indices
from mmcore._validation import as_finite_array, check_choice
from mmcore.mixture.base import BaseMixture, RandomStateLike, create_generator
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.diagnostics import (
    check_error_scale,
    warn_about_fit,
    warn_about_outliers,
)
from mmcore.mixture.e_step.accumulate import accumulate_statistics
from mmcore.mixture.initialization.initializer import Initializer
from mmcore.mixture.initialization.subsample import LazySubsample
from mmcore.mixture.lattice import Lattice
from mmcore.mixture.m_step.update import MStep
from mmcore.mixture.m_step.variational import (
    WEIGHT_PRIOR_TYPES,
    VariationalMStep,
    VariationalPosterior,
    VariationalPrior,
)
from mmcore.mixture.options import check_em_options, scale_fractional_weights
from mmcore.mixture.parameters import (
    MixtureParameters,
    NotPositiveDefiniteError,
    invert_covariances,
)
from mmcore.mixture.problem import FitProblem, Objective
from mmcore.mixture.progress import display_progress
from mmcore.mixture.search.default_start import screen_outliers
from mmcore.mixture.variational_fit import (
    VariationalResult,
    estimate_overall_moments,
    prune_components,
    run_variational_em,
)


class BayesianGaussianMixture(BaseMixture):
    """A Gaussian mixture fitted by variational Bayes, which empties the components it doesn't need.

    The parameters and attributes are scikit-learn's. Rows may have errors, missing values and
    weights. As there, scores and labels use the expected log density under the posterior, which is
    slightly below a normalized density. `bic`, `aic`, `sample`, `adapt`, `marginal` and `condition`
    use ``weights_``, ``means_`` and ``covariances_`` as a point estimate.

    Parameters
    ----------
    n_components : int, default 1
        The maximum number of components.
    covariance_type : {"full", "tied", "diag", "spherical"}, default "full"
    tol : float or "auto", default "auto"
        A number stops plain updates when the total lower bound changes by less. "auto" also merges
        redundant components, accelerates the updates, and stops at a small remaining gain.
    reg_covar : float or "auto", default "auto"
        A number is added to each component's sample variances. "auto" adds nothing, and keeps
        covariances above a floor that follows each feature's own scale.
    max_iter, n_init, init_params
        As for `GaussianMixture`.
    weight_concentration_prior_type : {"dirichlet_process", "dirichlet_distribution"}
    weight_concentration_prior : float, default 1 / n_components
        Larger values favor more components.
    mean_precision_prior : float, default 1
        The weight of `mean_prior`, in rows.
    mean_prior : array_like of shape (n_features,), default the mean of X
    degrees_of_freedom_prior : float, default n_features
        Of the Wishart prior; above ``n_features - 1``.
    covariance_prior : array_like or float, default the covariance of X without its errors
        Of shape (n_features, n_features) if full or tied, (n_features,) if diag, and a number if
        spherical.
    random_state, warm_start, verbose, verbose_interval, n_threads
        As for `GaussianMixture`.

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_ : ndarray
        Posterior means, shaped as for `GaussianMixture`. The covariances invert the precisions.
    weight_concentration_ : ndarray of shape (n_components,), or a pair of them for a process
    mean_precision_ : ndarray of shape (n_components,)
    degrees_of_freedom_ : ndarray of shape (n_components,), or float if tied
    weight_concentration_prior_, mean_precision_prior_, degrees_of_freedom_prior_ : float
    mean_prior_, covariance_prior_ : ndarray
    lower_bounds_, lower_bound_ : ndarray of shape (n_iter_,), and float
        The total evidence lower bound after each update, without constants, and its last value.
    outlier_indices_ : ndarray of shape (n_outliers,)
        Rows far from all others, which are left out if `tol` and `reg_covar` are both "auto".
    converged_, n_iter_, n_parameters_, fitted_with_errors_, n_features_in_, feature_names_in_
        As for `GaussianMixture`.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal([[-5.0], [5.0]] * 500)
    >>> BayesianGaussianMixture(5).fit(X).weights_.round(2)
    array([0.5, 0.5, 0. , 0. , 0. ])
    """

    _metadata: ClassVar = {
        **dict.fromkeys(("fit", "score"), ("error_covariance", "projection", "sample_weight")),
        **dict.fromkeys(("predict", "predict_proba"), ("error_covariance", "projection")),
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 1000,
        n_init: int = 1,
        init_params: str = "vq",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: ArrayLike | None = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: ArrayLike | None = None,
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
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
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
    ) -> Self:
        """Fit the posterior. The arguments are those of `GaussianMixture.fit`."""
        check_em_options(self)
        prior_type = self.weight_concentration_prior_type
        check_choice(prior_type, "weight_concentration_prior_type", WEIGHT_PRIOR_TYPES)
        dataset = create_dataset(X, error_covariance, projection, sample_weight, self.n_threads)
        if len(dataset) < max(self.n_components, 2):
            raise ValueError(
                f"X needs at least 2 rows and at least n_components = {self.n_components}, but has "
                f"only n_samples = {len(dataset)}"
            )
        feature_name_source = X if projection is None else None
        is_warm_start = self.warm_start and "mean_precision_" in vars(self)
        if is_warm_start:
            self._check_warm_start(feature_name_source, dataset.n_features)
        dataset = scale_fractional_weights(dataset.validate_values())
        outlier_indices, shared_features, lattice = np.empty(0, np.intp), None, None
        if self.tol == self.reg_covar == "auto":  # one outlier would widen every default prior
            objective = Objective(self.n_components, self.covariance_type)
            screened = screen_outliers(FitProblem.create(dataset, objective))
            dataset, outlier_indices = screened.problem.dataset, screened.outlier_indices
            if self.mean_prior is None and self.covariance_prior is None:
                shared_features = screened.problem.shared_features
                lattice = Lattice.create(screened.problem)
        has_errors, subsample = (
            dataset.summary.has_errors,
            LazySubsample(dataset, self.n_components),
        )
        if has_errors:
            check_error_scale(subsample.scale_subsample.dataset, warn_only=self.reg_covar != "auto")
        if self.reg_covar == "auto":
            base = MStep(
                self.covariance_type,
                subsample.compute_variance_floor,
                subsample.compute_variance_floor_upper_bound(),
            )
        else:
            base = MStep(self.covariance_type, reg_covar=float(self.reg_covar))
        initializer = Initializer(dataset, subsample, base, self.n_components, shared_features)
        m_step = VariationalMStep(prior := self._create_prior(initializer), base, shared_features)
        if lattice is not None and self.n_components > 1:
            m_step.rounding_variances = lattice.compute_rounding_variances(dataset.n_features)
        try:
            best = self._fit_posterior(initializer, m_step, is_warm_start)
        except NotPositiveDefiniteError as error:
            raise ValueError(
                f"EM produced a singular covariance: {error}. "
                "Leave reg_covar at 'auto', or increase it"
            ) from None
        parameters = replace(best.em.parameters, weights=best.posterior.compute_expected_weights())
        # Empty components are the purpose of this model, and not a cause for a warning.
        reported = best.em._replace(
            parameters=replace(parameters, weights=np.ones(self.n_components))
        )
        warn_about_outliers(outlier_indices, "reg_covar to a number")
        warn_about_fit(reported, base, max_iter=self.max_iter if self.tol != 0 else 0)
        self._set_parameters(
            parameters, self.covariance_type, feature_name_source, with_errors=has_errors
        )
        self._record_unrouted_arguments(
            error_covariance=has_errors, projection=projection is not None
        )
        self._set_variational_attributes(prior, best)
        self.outlier_indices_ = outlier_indices
        return self

    def fit_predict(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
    ) -> Indices:
        """Fit, and return each row's most probable component. The arguments are `fit`'s."""
        metadata = {"error_covariance": error_covariance, "projection": projection}
        return self.fit(X, sample_weight=sample_weight, **metadata).predict(X, **metadata)

    def _fit_posterior(
        self, initializer: Initializer, m_step: VariationalMStep, is_warm_start: bool
    ) -> VariationalResult:
        """Return the best result. Features are shared only if the others have clusters."""
        results = self._generate_results(initializer, m_step, is_warm_start)
        best = max(results, key=lambda result: result.em.objective)
        counts = best.posterior.mean_precision - m_step.prior.mean_precision
        if m_step.shared_features is None or np.count_nonzero(counts > 1) > 1:
            return best
        initializer = replace(initializer, ignored_features=None)
        return self._fit_posterior(
            initializer, replace(m_step, shared_features=None), is_warm_start
        )

    def _generate_results(
        self, initializer: Initializer, m_step: VariationalMStep, is_warm_start: bool
    ) -> Iterator[VariationalResult]:
        """Yield the result of each initialization."""
        dataset, tol = initializer.dataset, None if self.tol == "auto" else float(self.tol)
        rng = (
            create_generator(self.random_state)
            if self.n_init > (self.init_params == "vq")
            else None
        )
        for index in range(1 if is_warm_start else self.n_init):
            if is_warm_start:
                start, m_step.posterior = self._get_scoring_parameters()[0], self._get_posterior()
            else:
                if rng is None or (index == 0 and self.init_params == "vq"):
                    start = initializer.initialize_by_vq()
                else:
                    method = "kmeans" if self.init_params == "vq" else self.init_params
                    start = initializer.initialize_randomly(method, rng)
                if tol is None and self.max_iter:
                    start = prune_components(dataset, start, m_step)
                start = m_step.update(start, accumulate_statistics(dataset, start)).parameters
            n_updates = self.max_iter if tol == 0 else None
            with display_progress(self.verbose, self.verbose_interval, n_updates) as callback:
                result = run_variational_em(
                    dataset,
                    start,
                    m_step,
                    tol=tol,
                    max_iter=self.max_iter,
                    previous_lower_bound=vars(self).get("lower_bound_") if is_warm_start else None,
                    callback=callback,
                )
            yield result

    def _create_prior(self, initializer: Initializer) -> VariationalPrior:
        """Validate the hyperparameters of the prior, and estimate those that are None."""
        d = initializer.dataset.n_features
        concentration = self._get_prior_scalar("weight_concentration_prior", 1 / self.n_components)
        mean_precision = self._get_prior_scalar("mean_precision_prior", 1)
        degrees_of_freedom = self._get_prior_scalar("degrees_of_freedom_prior", d, d - 1)
        if self.mean_prior is None or self.covariance_prior is None:
            mean, covariance = estimate_overall_moments(initializer)
        if self.mean_prior is not None:
            mean = as_finite_array(self.mean_prior, "mean_prior", (d,))
        if self.covariance_prior is not None:
            shape = {"diag": (d,), "spherical": ()}.get(self.covariance_type, (d, d))
            covariance = as_finite_array(self.covariance_prior, "covariance_prior", shape)
            invert_covariances(np.atleast_1d(covariance)[None], "covariance_prior")
        if self.covariance_type == "spherical":
            covariance = np.full(d, covariance.mean())
        is_process = self.weight_concentration_prior_type == "dirichlet_process"
        return VariationalPrior(
            is_process, concentration, mean_precision, mean, degrees_of_freedom, covariance
        )

    def _get_prior_scalar(self, name: str, default: float, lower_limit: float = 0) -> float:
        if (value := getattr(self, name)) is None:
            return float(default)
        if not isinstance(value, Real) or not lower_limit < float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number above {lower_limit}, not {value!r}")
        return float(value)

    def _set_variational_attributes(
        self, prior: VariationalPrior, result: VariationalResult
    ) -> None:
        self.weight_concentration_prior_ = prior.weight_concentration
        self.mean_precision_prior_, self.mean_prior_ = prior.mean_precision, prior.mean
        self.degrees_of_freedom_prior_ = prior.degrees_of_freedom
        is_spherical = self.covariance_type == "spherical"
        self.covariance_prior_ = float(prior.covariance[0]) if is_spherical else prior.covariance
        concentration, self.mean_precision_, degrees = result.posterior
        self.weight_concentration_ = (
            tuple(concentration) if concentration.ndim == 2 else concentration
        )
        self.degrees_of_freedom_ = float(degrees[0]) if self.covariance_type == "tied" else degrees
        self.converged_, self.n_iter_ = result.em.converged, len(result.lower_bounds)
        self.lower_bounds_ = np.array(result.lower_bounds)
        self.lower_bound_ = result.lower_bounds[-1] if result.lower_bounds else -math.inf

    def _get_posterior(self) -> VariationalPosterior:
        """Return the posterior's attributes, which may have been assigned, or raise ValueError."""
        k, d = self._get_parameters().means.shape

        def get_attribute(name: str, shape: tuple[int, ...], lower_limit: float = 0) -> Floats:
            values = as_finite_array(getattr(self, name), name, shape)
            if values.min() <= lower_limit:
                raise ValueError(f"{name} must be above {lower_limit}, but has {values.min()}")
            return values

        is_process = np.ndim(self.weight_concentration_) == 2
        degrees_shape = () if self.covariance_type_ == "tied" else (k,)
        return VariationalPosterior(
            get_attribute("weight_concentration_", (2, k) if is_process else (k,)),
            get_attribute("mean_precision_", (k,)),
            np.broadcast_to(get_attribute("degrees_of_freedom_", degrees_shape, d - 1), k),
        )

    def _get_scoring_parameters(self) -> tuple[MixtureParameters, float]:
        parameters = self._get_parameters()
        if "mean_precision_" not in vars(self):  # a derived mixture, which is a point estimate
            return parameters, 0.0
        weights, log_offset = self._get_posterior().compute_e_step_weights(self.n_features_in_)
        return replace(parameters, weights=weights), log_offset
