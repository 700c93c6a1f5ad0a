"""Classification of sequences of rows, with one mixture for each class."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from mmcore._estimator import (
    Estimator,
    as_labels,
    check_feature_names,
    check_label_types,
    get_feature_names,
)
from mmcore._types import Array, Floats
from mmcore._validation import check_2d_shape
from mmcore.mixture.base import RandomStateLike, require_error_covariance
from mmcore.mixture.data.dataset import Dataset
from mmcore.mixture.data.inputs import create_dataset, parse_error_covariance
from mmcore.mixture.data.units import compute_unit_scale, convert_to_unit, extract_unit
from mmcore.mixture.e_step.adapted import score_mixtures
from mmcore.mixture.gaussian import GaussianMixture
from mmcore.mixture.parameters import MixtureParameters

BATCH_BYTES = 2**24  # the size of a batch of sequences that is concatenated for scoring


class _ParsedSequence(NamedTuple):
    """One input sequence, with validated shapes."""

    sequence_index: int
    values: Array  # (n_rows, n_features)
    errors: Array | None  # as `Dataset.errors`


class MixtureClassifier(Estimator):
    """Fits a mixture to each class's rows, and scores a sequence by the sum over its rows.

    The class priors are uniform.

    Parameters
    ----------
    n_components, covariance_type, tol, reg_covar, covariance_prior, variance_floor, max_iter, \
n_init, init_params, random_state, n_threads
        As for `GaussianMixture`, for each class.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    mixtures_ : list of GaussianMixture
        In the same order.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if the sequences had columns named by strings.

    Examples
    --------
    >>> low, high = [[0.0], [1.0], [2.0]], [[8.0], [9.0], [10.0]]
    >>> MixtureClassifier(1).fit([low, high], ["low", "high"]).predict([[[7.0], [9.5]]])
    array(['high'], dtype='<U4')
    """

    _kind = "classifier"
    _allows_nan = True
    _metadata = dict.fromkeys(("fit", "predict", "score"), ("error_covariance",))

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
        random_state: RandomStateLike = None,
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
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(
        self, sequences: Sequence[ArrayLike], labels: ArrayLike, *, error_covariance: Any = None
    ) -> Self:
        """Fit each class's mixture to the pooled rows of its sequences.

        Parameters
        ----------
        sequences : sequence of array_like, each of shape (n_rows, n_features)
            Their lengths may differ. NaN is a missing value.
        labels : array_like of shape (n_sequences,)
        error_covariance : sequence or float, optional
            For each sequence, its errors as for `GaussianMixture.fit`; or one variance for all.
        """
        parsed, feature_name_source = _parse_sequences(sequences, error_covariance)
        labels = as_labels(labels, len(parsed), "labels")
        classes, class_indices = np.unique(labels, return_inverse=True)
        mixtures = []
        for class_index, label in enumerate(classes.tolist()):
            members = [parsed[index] for index in np.flatnonzero(class_indices == class_index)]
            dataset = _concatenate_sequences(members, self.n_threads)
            errors = dataset.errors
            if errors is not None and errors.shape[2] == 1:
                errors = errors[:, :, 0]
            try:
                mixture = GaussianMixture(**self.get_params())
                mixtures.append(mixture.fit(dataset.values, error_covariance=errors))
            except ValueError as error:
                raise ValueError(f"class {label!r}: {error}") from None
        self.classes_, self.mixtures_ = classes, mixtures
        self._record_unrouted_arguments(error_covariance=self._is_fitted_with_errors())
        self._record_features(feature_name_source, parsed[0].values.shape[1])
        return self

    def log_likelihood(
        self, sequences: Sequence[ArrayLike], *, error_covariance: Any = None
    ) -> Floats:
        """Return each sequence's log-likelihood, of shape (n_sequences, n_classes).

        The arguments are `fit`'s. With errors, this is uncertainty decoding. Without, the rows
        are scored as exact.
        """
        return self._score_classes(self._get_class_parameters(), sequences, error_covariance)

    def predict(self, sequences: Sequence[ArrayLike], *, error_covariance: Any = None) -> Array:
        """Return each sequence's most probable class, of shape (n_sequences,).

        After a fit with errors, `error_covariance` is required; pass 0 for exact rows.
        """
        class_parameters = self._get_class_parameters()
        if self._is_fitted_with_errors():
            require_error_covariance(error_covariance, self)
        scores = self._score_classes(class_parameters, sequences, error_covariance)
        predicted: Array = self.classes_[scores.argmax(axis=1)]
        return predicted

    def score(
        self, sequences: Sequence[ArrayLike], labels: ArrayLike, *, error_covariance: Any = None
    ) -> float:
        """Return the accuracy of `predict`, as a fraction of the sequences."""
        unrouted_score: float | None = self._get_unrouted_score(error_covariance=error_covariance)
        if unrouted_score is not None:
            return unrouted_score
        predicted = self.predict(sequences, error_covariance=error_covariance)
        labels = as_labels(labels, len(predicted), "labels")
        check_label_types(labels, self.classes_)
        return float(np.mean(predicted == labels))

    def _is_fitted_with_errors(self) -> bool:
        return any(mixture.fitted_with_errors_ for mixture in self.mixtures_)

    def _check_fitted(self) -> None:
        self._get_class_parameters()

    def _get_class_parameters(self) -> list[MixtureParameters]:
        """Validate the fitted attributes, which may have been assigned, and return the models."""
        super()._check_fitted()
        if not np.iterable(self.mixtures_) or not all(
            isinstance(mixture, GaussianMixture) for mixture in self.mixtures_
        ):
            raise ValueError("mixtures_ must be a list of GaussianMixture instances")
        if not isinstance(self.mixtures_, list):
            self.mixtures_ = list(self.mixtures_)
        if not isinstance(self.classes_, np.ndarray) or self.classes_.dtype == object:
            self.classes_ = as_labels(self.classes_, len(self.mixtures_), "classes_")
        if not self.mixtures_ or self.classes_.shape != (len(self.mixtures_),):
            raise ValueError(
                f"mixtures_ must have one mixture for each class, but it has "
                f"{len(self.mixtures_)} and classes_ has shape {self.classes_.shape}"
            )
        class_parameters = [mixture._get_parameters() for mixture in self.mixtures_]
        for n_features in {parameters.means.shape[1] for parameters in class_parameters}:
            self._validate_feature_attributes(n_features, "an element of mixtures_")
        return class_parameters

    def _score_classes(
        self,
        class_parameters: list[MixtureParameters],
        sequences: Sequence[ArrayLike],
        error_covariance: Any,
    ) -> Floats:
        parsed, feature_name_source = _parse_sequences(sequences, error_covariance)
        for estimator in (self, *self.mixtures_):
            estimator._compare_features(feature_name_source, parsed[0].values.shape[1])
        scores = np.empty((len(parsed), len(class_parameters)))
        for batch in _generate_batches(parsed):
            dataset = _concatenate_sequences(batch, self.n_threads)
            start_indices = np.cumsum([0] + [len(sequence.values) for sequence in batch[:-1]])
            batch_scores = scores[batch[0].sequence_index : batch[-1].sequence_index + 1]
            batch_scores[:] = score_mixtures(dataset, class_parameters, start_indices)
        return scores


def _parse_sequences(
    sequences: Sequence[ArrayLike], error_covariance: Any
) -> tuple[list[_ParsedSequence], object]:
    """Validate shapes and feature names. Also return the first sequence that has names, or None."""
    if not len(sequences):
        raise ValueError("sequences is empty")
    if not np.iterable(error_covariance):
        error_covariance = [error_covariance] * len(sequences)
    if len(error_covariance) != len(sequences):
        raise ValueError(
            f"error_covariance must be a scalar, or have an entry for each of the "
            f"{len(sequences)} sequences; it has {len(error_covariance)}"
        )
    parsed: list[_ParsedSequence] = []
    feature_name_source = feature_names = unit = None
    for index, (sequence, errors) in enumerate(zip(sequences, error_covariance, strict=True)):
        try:
            unit = extract_unit(sequence, "X")[1] if unit is None else unit
            values = convert_to_unit(sequence, unit, "X")
            check_2d_shape(values.shape, "X")
            if parsed and values.shape[1] != (n_features := parsed[0].values.shape[1]):
                raise ValueError(
                    f"X has {values.shape[1]} features, but sequence 0 has {n_features}"
                )
            if values is not sequence and (names := get_feature_names(sequence)) is not None:
                check_feature_names(names, feature_names)
                if feature_names is None:
                    feature_name_source, feature_names = sequence, names
            if errors is not None and values is sequence:
                errors = parse_error_covariance(errors, len(values), values.shape[1], unit)
            elif errors is not None:  # the sequence may have column names or a unit
                errors = create_dataset(sequence, errors).errors
                scale = compute_unit_scale(extract_unit(sequence, "X")[1], unit, "X")
                if errors is not None and scale != 1:
                    errors = errors * scale**2
        except ValueError as error:
            raise ValueError(f"sequence {index}: {error}") from None
        parsed.append(_ParsedSequence(index, values, errors))
    return parsed, feature_name_source


def _generate_batches(sequences: list[_ParsedSequence]) -> Iterator[list[_ParsedSequence]]:
    """Yield consecutive sequences in batches of about `BATCH_BYTES`."""
    start = n_bytes = 0
    for index, values, errors in sequences:
        n_bytes += 8 * values.size * (1 if errors is None else 1 + errors.shape[2])
        if n_bytes >= BATCH_BYTES or index == len(sequences) - 1:
            yield sequences[start : index + 1]
            start, n_bytes = index + 1, 0


def _concatenate_sequences(sequences: list[_ParsedSequence], n_threads: int | None) -> Dataset:
    """Return one validated dataset. A ValueError names the sequence with the invalid value."""
    values = np.concatenate([sequence.values for sequence in sequences])
    try:
        errors = _concatenate_errors(sequences)
        return Dataset(values, errors, n_threads=n_threads).validate_values()
    except ValueError:
        for index, values, errors in sequences:
            try:
                Dataset(values, errors).validate_values()
            except ValueError as error:
                raise ValueError(f"sequence {index}: {error}") from None
        raise


def _concatenate_errors(sequences: list[_ParsedSequence]) -> Array | None:
    """Concatenate the error covariances: as matrices if any sequence has them, else variances."""
    arrays = [errors for _, _, errors in sequences if errors is not None]
    if not arrays:
        return None
    if len(arrays) == len(sequences) and all(
        len(errors) == 1 and np.array_equal(errors, arrays[0]) for errors in arrays
    ):
        return arrays[0]
    n_rows = sum(len(sequence.values) for sequence in sequences)
    n_features, n_columns = arrays[0].shape[1], max(errors.shape[2] for errors in arrays)
    dtype = np.result_type(np.float32, *{errors.dtype for errors in arrays})
    concatenated = np.zeros((n_rows, n_features, n_columns), dtype)
    stop = 0
    for _, values, errors in sequences:
        start, stop = stop, stop + len(values)
        if errors is not None and errors.shape[2] == n_columns:
            concatenated[start:stop] = errors
        elif errors is not None:
            concatenated[start:stop, range(n_features), range(n_features)] = errors[:, :, 0]
    return concatenated
