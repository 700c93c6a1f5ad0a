"""Inference with a fitted mixture: scoring, prediction, sampling and derived mixtures."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._estimator import get_feature_names
from mmcore._tables import stack_table_columns
from mmcore._types import Array, Floats, Indices
from mmcore._validation import (
    as_finite_array,
    as_numeric_array,
    check_choice,
    check_count,
    check_non_negative,
)
from mmcore.mixture.attributes import MixtureAttributes
from mmcore.mixture.baum_welch import BaumWelchStatistics
from mmcore.mixture.conditioning import compute_conditionals
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.e_step.accumulate import (
    accumulate_statistics,
    compute_log_likelihood,
    score_rows,
)
from mmcore.mixture.m_step.adaptation import ADAPTABLE_PARAMETERS, adapt_parameters
from mmcore.mixture.parameters import (
    MixtureParameters,
    NotPositiveDefiniteError,
    validate_parameters,
)
from mmcore.mixture.selection_function import SelectionFunction, compute_selected_log_likelihood

RandomStateLike = int | np.random.Generator | np.random.RandomState | None


def create_generator(random_state: RandomStateLike) -> np.random.Generator:
    """Return a generator. None draws its seed from NumPy's global state, as in scikit-learn."""
    if random_state is None:
        return np.random.default_rng(np.random.randint(2**31, size=4))  # noqa: NPY002
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31, size=4))
    return np.random.default_rng(random_state)


def require_error_covariance(error_covariance: object, estimator: object) -> None:
    """Raise ValueError if `error_covariance` is None. Call it after a fit with errors."""
    if error_covariance is None:
        raise ValueError(
            f"this {type(estimator).__name__} was fitted with error_covariance, so scoring "
            "requires it too (pass 0 for exact samples). In cross-validation, call "
            "sklearn.set_config(enable_metadata_routing=True); cross_val_predict never passes it"
        )


class BaseMixture(MixtureAttributes):
    """The methods of a fitted mixture. A subclass implements ``fit`` with `_set_parameters`."""

    _kind = "density_estimator"
    _allows_nan = True
    n_threads: int | None
    random_state: RandomStateLike

    @classmethod
    def from_parameters(
        cls,
        weights: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        *,
        covariance_type: str = "full",
    ) -> Self:
        """Return a fitted mixture with the given parameters.

        Parameters
        ----------
        weights : array_like of shape (n_components,)
            They sum to 1.
        means : array_like of shape (n_components, n_features)
        covariances : array_like
            Positive definite, in the shape of ``covariances_`` for the type.
        covariance_type : {"full", "tied", "diag", "spherical"}, default "full"
        """
        parameters = validate_parameters(weights, means, covariances, covariance_type)
        model = cls().set_params(
            n_components=len(parameters.means), covariance_type=covariance_type
        )
        model._set_parameters(parameters, covariance_type, None, with_errors=False)
        return model

    def score_samples(
        self, X: ArrayLike, *, error_covariance: Any = None, projection: Any = None
    ) -> Floats:
        """Return each row's log density, of shape (n_samples,). The arguments are `fit`'s."""
        return self._score_rows(X, error_covariance, projection, "log_densities")[0]

    def predict(
        self, X: ArrayLike, *, error_covariance: Any = None, projection: Any = None
    ) -> Indices:
        """Return each row's most probable component, of shape (n_samples,). See `fit`."""
        return self._score_rows(X, error_covariance, projection, "labels")[0]

    def predict_proba(
        self, X: ArrayLike, *, error_covariance: Any = None, projection: Any = None
    ) -> Floats:
        """Return responsibilities, of shape (n_samples, n_components). Arguments are `fit`'s."""
        return self._score_rows(X, error_covariance, projection, "responsibilities")[0]

    def denoise(
        self, X: ArrayLike, *, error_covariance: Any = None, projection: Any = None
    ) -> tuple[Floats, Floats]:
        """Return the posterior of each noise-free row, missing values included.

        The arguments are `fit`'s.

        Returns
        -------
        means : ndarray of shape (n_samples, n_features)
        covariances : ndarray of shape (n_samples, n_features, n_features)
            They include the between-component covariance of the posterior.
        """
        outputs = "posterior_means", "posterior_covariances"
        means, covariances = self._score_rows(X, error_covariance, projection, *outputs)
        return means, covariances

    def score(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
        selection: SelectionFunction | None = None,
    ) -> float:
        """Return the weighted mean log density of the rows. The arguments are `fit`'s.

        After a fit with errors, `error_covariance` is required; pass 0 for exact rows. With
        `selection`, the density is that of the selected rows, without the constant log selection.
        """
        return self._evaluate_criterion(
            "score", X, error_covariance, projection, sample_weight, selection
        )

    def bic(
        self,
        X: ArrayLike,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
        selection: SelectionFunction | None = None,
    ) -> float:
        """Return the Bayesian information criterion; lower is better. Arguments are `score`'s."""
        return self._evaluate_criterion(
            "bic", X, error_covariance, projection, sample_weight, selection
        )

    def aic(
        self,
        X: ArrayLike,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
        selection: SelectionFunction | None = None,
    ) -> float:
        """Return Akaike's information criterion; lower is better. The arguments are `score`'s."""
        return self._evaluate_criterion(
            "aic", X, error_covariance, projection, sample_weight, selection
        )

    def sample(self, n_samples: int = 1) -> tuple[Floats, Indices]:
        """Draw noise-free rows, using ``random_state``.

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
        labels : ndarray of shape (n_samples,)
            Each row's component. Rows come grouped by component, as in scikit-learn.
        """
        parameters, rng = self._get_parameters(), create_generator(self.random_state)
        weights, covariances = parameters.weights, parameters.covariances
        counts = rng.multinomial(check_count(n_samples, "n_samples"), weights / weights.sum())
        cholesky_factors = (
            np.linalg.cholesky(covariances) if parameters.is_full else np.sqrt(covariances)
        )
        X = rng.standard_normal((n_samples, self.n_features_in_))
        groups = np.split(X, counts.cumsum()[:-1])
        for group, mean, factor in zip(groups, parameters.means, cholesky_factors, strict=True):
            np.add(group @ factor.T if parameters.is_full else group * factor, mean, out=group)
        return X, np.repeat(np.arange(len(counts)), counts)

    def compute_statistics(
        self,
        X: ArrayLike,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
    ) -> BaumWelchStatistics:
        """Return the Baum-Welch statistics of the rows, about zero. The arguments are `fit`'s.

        Returns
        -------
        BaumWelchStatistics
            With ``counts``, ``first_order``, ``second_order`` and ``log_likelihood``. Those of
            several sets of rows add.
        """
        parameters, _ = self._get_scoring_parameters()
        dataset = self._create_dataset(X, error_covariance, projection, sample_weight)
        statistics = accumulate_statistics(dataset.validate_values(), parameters)
        return BaumWelchStatistics.from_centered(statistics, parameters.means)

    def adapt(
        self,
        X: ArrayLike,
        *,
        error_covariance: Any = None,
        projection: Any = None,
        sample_weight: Any = None,
        relevance: float = 16.0,
        parameters: str | Collection[str] = ("means",),
    ) -> Self:
        """Return a new mixture that is MAP-adapted to the rows.

        Parameters
        ----------
        X, error_covariance, projection, sample_weight
            As for `fit`.
        relevance : float, default 16
            The relevance factor: the number of exact rows that moves a parameter half-way to their
            estimate. Noisy rows count for less.
        parameters : collection of {"means", "covariances", "weights"}, default ("means",)
            Those to adapt. The others are copied.
        """
        background = self._get_parameters()
        names = [parameters] if isinstance(parameters, str) else parameters
        if not isinstance(names, Collection) or not len(names):
            raise ValueError(f"parameters must name some of {ADAPTABLE_PARAMETERS}, not {names!r}")
        for name in names:
            check_choice(name, "each of parameters", ADAPTABLE_PARAMETERS)
        relevance = check_non_negative(relevance, "relevance")
        dataset = self._create_dataset(X, error_covariance, projection, sample_weight)
        dataset = dataset.validate_values()
        adapted = adapt_parameters(dataset, background, self.covariance_type_, names, relevance)
        if "covariances" in names:
            try:
                _ = adapted.inverse_cholesky
            except NotPositiveDefiniteError as error:
                raise ValueError(f"{error} after adaptation: increase relevance") from None
        model = self._clone_with_parameters(adapted, np.arange(self.n_features_in_))
        model.fitted_with_errors_ |= dataset.summary.has_errors
        return model

    def marginal(self, features: ArrayLike) -> Self:
        """Return the mixture over some features, given by index or column name, in that order."""
        parameters, indices = self._get_parameters(), self._validate_feature_indices(features)
        return self._clone_with_parameters(parameters.compute_marginal(indices), indices)

    def condition(self, features: ArrayLike, values: ArrayLike) -> Self | list[Self]:
        """Return the mixture over the other features, given the exact values of some.

        Parameters
        ----------
        features : array_like of int or str, of shape (n_given,)
            Indices or column names.
        values : array_like of shape (n_given,) or (n_samples, n_given)
            A table or a Series with the model's feature names is read by name.

        Returns
        -------
        mixture, or list of mixtures
            A list, with one for each row, if `values` has two dimensions.
        """
        parameters, observed = self._get_parameters(), self._validate_feature_indices(features)
        free = np.setdiff1d(np.arange(self.n_features_in_), observed)
        if not len(free):
            raise ValueError("features must leave at least one feature free")
        values = stack_table_columns(self._select_named_values(values, observed), "values")
        points = np.atleast_1d(as_numeric_array(values, "values"))
        if points.shape[-1] != len(observed) or points.ndim > 2 or not points.size:
            raise ValueError(
                f"values must have shape ({len(observed)},) or (n_samples, {len(observed)}), "
                f"not {points.shape}"
            )
        rows = as_finite_array(points, "values", points.shape).reshape(-1, len(observed))
        models = [
            self._clone_with_parameters(conditional, free)
            for conditional in compute_conditionals(parameters, observed, free, rows)
        ]
        return models if points.ndim == 2 else models[0]

    def _select_named_values(self, values: Any, features: Indices) -> Any:
        """Return the given features of a table or a Series, if it and the model have names."""
        labels = get_feature_names(values)
        if labels is None and hasattr(values, "iloc") and values.ndim == 1:
            labels = get_feature_names(values.to_frame().T)
        if labels is None or not hasattr(self, "feature_names_in_"):
            return values
        names = self.feature_names_in_[features].tolist()
        if not set(names) <= set(labels):
            raise ValueError(f"values has the labels {list(labels)}, but features are {names}")
        return values[names]

    def _get_scoring_parameters(self) -> tuple[MixtureParameters, float]:
        """Return the parameters that score rows, and a constant to add to each log density."""
        return self._get_parameters(), 0.0

    def _check_warm_start(self, X: object, n_features: int) -> None:
        """Raise ValueError unless the fitted mixture can be the start of a fit to `X`."""
        self._get_parameters()
        self._compare_features(X, n_features)
        if (len(self.weights_), self.covariance_type_) != (self.n_components, self.covariance_type):
            raise ValueError(
                "warm_start and partial_fit require the previous n_components and covariance_type"
            )

    def _clone_with_parameters(self, parameters: MixtureParameters, features: Indices) -> Self:
        """Return a mixture of this class with `parameters`, over the given feature indices."""
        model = type(self)().set_params(
            n_components=len(parameters.weights),
            covariance_type=self.covariance_type_,
            n_threads=self.n_threads,
            random_state=self.random_state,
        )
        model._set_parameters(
            parameters, self.covariance_type_, None, with_errors=self.fitted_with_errors_
        )
        if hasattr(self, "feature_names_in_"):
            model.feature_names_in_ = self.feature_names_in_[features]
        return model

    def _validate_feature_indices(self, features: ArrayLike) -> Indices:
        """Return `features`, which are indices or names, as distinct, non-negative indices."""
        indices, n_features = np.atleast_1d(features), self.n_features_in_
        if indices.ndim == 1 and indices.dtype.kind in "OUT":
            items = np.atleast_1d(np.asarray(features, dtype=object))
            indices = np.array([self._find_feature(i) if isinstance(i, str) else i for i in items])
        is_valid = indices.ndim == 1 and indices.dtype.kind in "iu" and len(indices)
        if not is_valid or not -n_features <= indices.min() <= indices.max() < n_features:
            raise ValueError(
                f"features must be indices of the {n_features} features or their names, "
                f"not {features!r}"
            )
        indices = indices.astype(np.intp) % n_features
        if len(set(indices)) < len(indices):
            raise ValueError(f"features must not repeat: {features!r}")
        return indices

    def _find_feature(self, name: str) -> int:
        if not hasattr(self, "feature_names_in_"):
            raise ValueError(
                f"features must be indices, not names such as {name!r}: the model was fitted "
                "without column names"
            )
        names = self.feature_names_in_.tolist()
        if names.count(name) != 1:
            raise ValueError(f"the feature {name!r} is not exactly one of the columns {names}")
        return int(names.index(name))

    def _create_dataset(
        self, X: ArrayLike, error_covariance: Any, projection: Any = None, sample_weight: Any = None
    ) -> Dataset:
        """Return a dataset with the fitted features. Call `_get_parameters` first."""
        dataset = create_dataset(X, error_covariance, projection, sample_weight, self.n_threads)
        self._compare_features(X if projection is None else None, dataset.n_features)
        return dataset

    def _score_rows(
        self, X: ArrayLike, error_covariance: Any, projection: Any, *outputs: str
    ) -> Sequence[Array]:
        parameters, log_offset = self._get_scoring_parameters()
        dataset = self._create_dataset(X, error_covariance, projection)
        results = score_rows(dataset, parameters, *outputs)
        return (
            [results[0] + log_offset] if log_offset and outputs == ("log_densities",) else results
        )

    def _evaluate_criterion(
        self,
        criterion: str,
        X: ArrayLike,
        error_covariance: Any,
        projection: Any,
        sample_weight: Any,
        selection: SelectionFunction | None,
    ) -> float:
        """Return the "score", "bic" or "aic" of the rows."""
        parameters, log_offset = self._get_parameters(), 0.0
        if criterion == "score":
            parameters, log_offset = self._get_scoring_parameters()
        unrouted_score: float | None = self._get_unrouted_score(
            error_covariance=error_covariance, projection=projection, selection=selection
        )
        if unrouted_score is not None:
            return unrouted_score
        if self.fitted_with_errors_:
            require_error_covariance(error_covariance, self)
        dataset = self._create_dataset(X, error_covariance, projection, sample_weight)
        total_weight: float = len(dataset)
        if sample_weight is not None or selection is not None:
            dataset = dataset.validate_values()
            total_weight = dataset.summary.total_weight
        if selection is None:
            log_likelihood = compute_log_likelihood(dataset, parameters)
        else:
            log_likelihood = compute_selected_log_likelihood(dataset, selection, parameters)
        if criterion == "score":
            return log_likelihood / total_weight + log_offset
        penalty = math.log(total_weight) if criterion == "bic" else 2
        return penalty * self._get_parameter_count() - 2 * log_likelihood
