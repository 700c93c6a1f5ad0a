"""Exact principal component analysis."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from numbers import Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import scipy  # Loads scipy.linalg lazily; a fitted model never needs it.
from numpy.typing import ArrayLike

from mmcore._estimator import Transformer
from mmcore._tables import stack_table_columns
from mmcore._types import Array, Floats
from mmcore._validation import (
    as_2d_array,
    as_finite_array,
    as_kernel_array,
    as_numeric_array,
    check_count,
    check_finite,
)

# A Gram or scatter matrix resolves eigenvalues to about 1e-16 of the largest. One below this ratio
# would retain fewer than 8 digits, so the SVD of the data is used instead.
_MIN_EIGENVALUE_RATIO = 1e-8
_SAFE_DIAGONAL_RANGE = (1e-140, 1e140)


class _RankCriterion(NamedTuple):
    """Retain `fixed_count` components or, if it is None, the fraction `energy` of the energy."""

    fixed_count: int | None
    energy: float
    power: int  # the energy is the sum of the singular values raised to this power

    def select_rank(self, singular_values: Floats, shape: tuple[int, ...]) -> int:
        """Return the number of components to retain for data of the given `shape`."""
        if self.fixed_count is not None:
            return self.fixed_count
        tolerance = max(shape) * np.finfo(np.float64).eps
        numerical_rank = int(np.count_nonzero(singular_values > tolerance * singular_values[0]))
        rank = max(1, min(numerical_rank, shape[0] - 1))
        if self.energy == 1:
            return rank
        cumulative_energy = np.cumsum(_compute_energy_ratios(singular_values, self.power))
        return min(int(np.searchsorted(cumulative_energy, self.energy - 1e-14)) + 1, rank)


class _Decomposition(NamedTuple):
    mean: Floats
    singular_values: Floats  # the full spectrum of the centered data, in descending order
    components: Floats  # the retained components, as rows


class PCA(Transformer):
    """Principal component analysis, by an exact decomposition in float64.

    Each component's entry of largest magnitude is positive (the first, in a tie). Centering removes
    one degree of freedom, so there are at most ``n_samples - 1`` components.

    Parameters
    ----------
    n_components : int or float, optional
        The number of components. A fraction between 0 and 1 overrides `energy`, as in
        scikit-learn. By default, `energy` decides.
    energy : float, default 0.95
        Retain the fewest components that explain this fraction of the energy. 1 retains every
        direction of nonzero variance.
    squared : bool, default False
        Define energy as the sum of the squared eigenvalues, instead of the sum of the eigenvalues.
    whiten : bool, default False
        Scale the coordinates to unit variance. A component without variance is not scaled.

    Attributes
    ----------
    n_components_ : int
    n_samples_ : int
    mean_ : ndarray of shape (n_features,)
    components_ : ndarray of shape (n_components_, n_features)
        Orthonormal rows, by decreasing variance.
    explained_variance_ : ndarray of shape (n_components_,)
        The covariance's eigenvalues, with ``n_samples - 1`` degrees of freedom.
    explained_variance_ratio_ : ndarray of shape (n_components_,)
        Their fractions of the total variance, regardless of `squared`.
    singular_values_ : ndarray of shape (n_components_,)
    noise_variance_ : float
        The mean of the discarded eigenvalues.

    Examples
    --------
    >>> PCA().fit([[0, 0], [3, 4], [6, 8]]).components_
    array([[0.6, 0.8]])
    """

    def __init__(
        self,
        n_components: float | None = None,
        *,
        energy: float = 0.95,
        squared: bool = False,
        whiten: bool = False,
    ) -> None:
        self.n_components = n_components
        self.energy = energy
        self.squared = squared
        self.whiten = whiten

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Compute the components of `X`, of shape (n_samples, n_features). `y` is ignored."""
        rows = as_2d_array(stack_table_columns(X, "X"), "X")
        n_samples, n_features = rows.shape
        if n_samples < 2:
            raise ValueError("PCA needs at least 2 samples, but X has 1 sample")
        criterion = self._create_rank_criterion(n_samples, n_features)
        decompose = _decompose_gram if n_samples < n_features else _decompose_scatter
        with np.errstate(invalid="ignore", over="ignore"):
            decomposition = decompose(rows, criterion) or _decompose_svd(rows, criterion)
        mean, singular_values, components = decomposition
        n_components = len(components)
        variances = singular_values**2 / (n_samples - 1)
        self.n_components_ = n_components
        self.n_samples_ = n_samples
        self.mean_ = mean
        self.components_ = _normalize_signs(components)
        self.singular_values_ = singular_values[:n_components]
        self.explained_variance_ = variances[:n_components]
        self.explained_variance_ratio_ = _compute_energy_ratios(singular_values, power=2)[
            :n_components
        ]
        self.noise_variance_ = float(
            variances[n_components:].sum() / max(len(variances) - n_components, 1)
        )
        self._record_features(X, n_features)
        return self

    def transform(self, X: ArrayLike) -> Any:
        """Return the coordinates of each row, (n_samples, n_components_). See `set_output`."""
        rows = as_2d_array(stack_table_columns(X, "X"), "X")
        self._check_features(X, rows.shape[1])
        scores = np.empty((len(rows), self.n_components_))
        with np.errstate(invalid="ignore"):
            for row_slice, block in _iterate_centered_blocks(rows, self.mean_):
                np.matmul(block, self.components_.T, out=scores[row_slice])
        # A non-finite input propagates to its whole row, and a non-finite parameter to a column.
        if not (np.isfinite(scores[:, 0]).all() and np.isfinite(scores[0]).all()):
            check_finite(rows, "X")
            self._check_finite_parameters()
        if self.whiten:
            scores /= self._compute_whitening_scales()
        return self._wrap_output(scores, X)

    def fit_transform(self, X: ArrayLike, y: object = None) -> Any:
        """Fit to `X` and return its coordinates, of shape (n_samples, n_components_)."""
        return self.fit(X).transform(X)

    def inverse_transform(self, X: ArrayLike) -> Floats:
        """Return the rows, of shape (n_samples, n_features), that have the coordinates `X`."""
        self._check_fitted()
        scores = as_2d_array(X, "X")
        if scores.shape[1] != self.n_components_:
            raise ValueError(f"X must have {self.n_components_} columns, not {scores.shape[1]}")
        check_finite(scores, "X")
        if self.whiten:
            scores = scores * self._compute_whitening_scales()
        with np.errstate(invalid="ignore"):
            rows: Floats = scores @ self.components_
            rows += self.mean_
        if not np.isfinite(rows[0]).all():
            self._check_finite_parameters()
        return rows

    def get_feature_names_out(self, input_features: object = None) -> Array:
        """Return the names of the output columns: ``pca0``, ``pca1`` and so on."""
        self._check_fitted()
        return np.array([f"pca{index}" for index in range(self.n_components_)], dtype=object)

    def _check_fitted(self) -> None:
        """Also convert assigned attributes to arrays, and check that their shapes agree."""
        super()._check_fitted()
        n_features = check_count(self.n_features_in_, "n_features_in_")
        n_components = check_count(self.n_components_, "n_components_")
        for name, shape in ("mean_", (n_features,)), ("components_", (n_components, n_features)):
            array = as_kernel_array(as_numeric_array(getattr(self, name), name))
            if array.shape != shape:
                raise ValueError(
                    f"{name} must have shape {shape}, not {array.shape}: n_components_ is "
                    f"{n_components} and n_features_in_ is {n_features}"
                )
            setattr(self, name, array)

    def _compute_whitening_scales(self) -> Floats:
        """Return each component's standard deviation, or 1 where that is only rounding error."""
        shape = (self.n_components_,)
        variances = as_finite_array(self.explained_variance_, "explained_variance_", shape)
        if variances.min() < 0:
            raise ValueError(f"explained_variance_ must not be negative, but has {variances.min()}")
        stds = np.sqrt(variances)
        tolerance = max(self.n_samples_, self.n_features_in_) * np.finfo(np.float64).eps
        return np.where(stds > tolerance * stds.max(), stds, 1)

    def _check_finite_parameters(self) -> None:
        check_finite(self.mean_, "mean_")
        check_finite(self.components_, "components_")

    def _create_rank_criterion(self, n_samples: int, n_features: int) -> _RankCriterion:
        """Validate the hyperparameters against the shape of the data."""
        if not isinstance(self.whiten, bool | np.bool_):
            raise ValueError(f"whiten must be True or False, not {self.whiten!r}")
        power = 4 if self.squared else 2
        if not isinstance(self.energy, Real) or not 0 < self.energy <= 1:
            raise ValueError(f"energy must be above 0 and at most 1, not {self.energy!r}")
        if self.n_components is None:
            return _RankCriterion(None, float(self.energy), power)
        if isinstance(self.n_components, Real) and 0 < self.n_components < 1:
            return _RankCriterion(None, float(self.n_components), power)
        n_components = check_count(self.n_components, "n_components")
        if n_components > min(n_samples, n_features):
            raise ValueError(
                f"n_components is {n_components}, but {n_samples} samples of {n_features} "
                f"feature(s) have at most {min(n_samples - 1, n_features)}"
            )
        if n_components == n_samples:
            warnings.warn(
                f"{n_components} samples have only {n_components - 1} components", stacklevel=3
            )
        return _RankCriterion(min(n_components, n_samples - 1), 1.0, power)


def _iterate_centered_blocks(rows: Array, mean: Floats) -> Iterator[tuple[slice, Floats]]:
    """Yield each block's slice and its rows minus `mean`. All blocks use the same buffer."""
    n_samples, n_features = rows.shape
    block_size = min(
        n_samples, max(2**14 // n_features, min(4 * n_features, 2**22 // n_features), 1)
    )
    buffer = np.empty((block_size, n_features))
    # NumPy broadcasts slowly over short rows.
    means = np.tile(mean, (block_size, 1)) if n_features < 64 else mean[None]
    for start in range(0, n_samples, block_size):
        row_count = min(block_size, n_samples - start)
        row_slice = slice(start, start + row_count)
        yield row_slice, np.subtract(rows[row_slice], means[:row_count], out=buffer[:row_count])


def _center_rows(rows: Array, order: Literal["C", "F"]) -> tuple[Floats, Floats]:
    """Return the mean and the centered rows. Shifting by the first row avoids cancellation."""
    shift = rows[0].astype(np.float64)
    centered = np.subtract(rows, shift, order=order)
    shifted_mean = centered.mean(axis=0)
    centered -= shifted_mean
    return shift + shifted_mean, centered


def _compute_energy_ratios(singular_values: Floats, power: int) -> Floats:
    """Return ``singular_values**power``, normalized to sum to 1 (or zeros, if all are zero)."""
    if singular_values[0] == 0:
        return np.zeros_like(singular_values)
    powers: Floats = (singular_values / singular_values[0]) ** power
    return powers / float(powers.sum())


def _decompose_gram(rows: Array, criterion: _RankCriterion) -> _Decomposition | None:
    """Eigendecompose the (n_samples, n_samples) Gram matrix; None if that is inaccurate."""
    mean, centered = _center_rows(rows, "C")
    gram = scipy.linalg.blas.dsyrk(1.0, centered.T, trans=1, lower=1)
    solution = _solve_eigenproblem(gram, rows.shape, criterion)
    if solution is None:
        return None
    singular_values, vectors = solution
    scaled_vectors = vectors / singular_values[: vectors.shape[1]]
    components = scipy.linalg.blas.dgemm(1.0, centered.T, scaled_vectors).T
    return _Decomposition(mean, singular_values, components)


def _decompose_scatter(rows: Array, criterion: _RankCriterion) -> _Decomposition | None:
    """Eigendecompose the (n_features, n_features) scatter matrix; None if that is inaccurate.

    The matrix is accumulated in one pass, about the mean of a subsample.
    """
    n_samples, n_features = rows.shape
    shift = _center_rows(rows[:: 1 + n_samples // 256], "C")[0]
    shifted_sum, scatter = np.zeros(n_features), np.zeros((n_features, n_features), order="F")
    for _, block in _iterate_centered_blocks(rows, shift):
        shifted_sum += scipy.linalg.blas.dgemv(1.0, block.T, np.ones(len(block)))
        scatter = scipy.linalg.blas.dsyrk(1.0, block.T, beta=1.0, c=scatter, lower=1, overwrite_c=1)
    scatter = scipy.linalg.blas.dsyr(-1 / n_samples, shifted_sum, a=scatter, lower=1, overwrite_a=1)
    solution = _solve_eigenproblem(scatter, rows.shape, criterion)
    return solution and _Decomposition(shift + shifted_sum / n_samples, solution[0], solution[1].T)


def _solve_eigenproblem(
    matrix: Floats, shape: tuple[int, ...], criterion: _RankCriterion
) -> tuple[Floats, Floats] | None:
    """Return the singular values and retained eigenvectors, or None if precision is lost."""
    if not _SAFE_DIAGONAL_RANGE[0] < matrix.diagonal().max() < _SAFE_DIAGONAL_RANGE[1]:
        return None
    solver = _SymmetricEigensolver(matrix)
    singular_values = np.sqrt(np.maximum(solver.eigenvalues, 0))
    n_components = criterion.select_rank(singular_values, shape)
    if solver.eigenvalues[n_components - 1] < _MIN_EIGENVALUE_RATIO * solver.eigenvalues[0]:
        return None
    return singular_values, solver.compute_leading_eigenvectors(n_components)


def _decompose_svd(rows: Array, criterion: _RankCriterion) -> _Decomposition:
    """Compute the SVD of the centered data: slower, but accurate for small singular values."""
    check_finite(rows, "X")
    mean, centered = _center_rows(rows, "F")
    if not np.isfinite(mean).all():
        raise ValueError("X holds values too large to sum in float64")
    if len(rows) > rows.shape[1]:
        _, r_factor = scipy.linalg.qr(centered, mode="raw", overwrite_a=True, check_finite=False)
        centered = np.asarray(r_factor, dtype=np.float64)
    vectors, singular_values, _ = scipy.linalg.svd(
        centered.T, full_matrices=False, overwrite_a=True
    )
    n_components = criterion.select_rank(singular_values, rows.shape)
    return _Decomposition(mean, singular_values, vectors.T[:n_components].copy())


class _SymmetricEigensolver:
    """Computes all eigenvalues of a symmetric matrix, descending, and eigenvectors on demand.

    These are the LAPACK steps of ``scipy.linalg.eigh``, which needs the number of eigenvectors in
    advance. The lower triangle of `matrix` is read and overwritten.
    """

    def __init__(self, matrix: Floats) -> None:
        lwork, _ = scipy.linalg.lapack.dsytrd_lwork(len(matrix), lower=1)
        reduced = scipy.linalg.lapack.dsytrd(matrix, lower=1, lwork=int(lwork), overwrite_a=1)
        self._reflectors, self._diagonal, self._off_diagonal, self._tau, _ = reduced
        ascending = scipy.linalg.eigvalsh_tridiagonal(
            self._diagonal, self._off_diagonal, lapack_driver="sterf"
        )
        self.eigenvalues = np.asarray(ascending[::-1], dtype=np.float64)

    def compute_leading_eigenvectors(self, n_vectors: int) -> Floats:
        """Return the eigenvectors of the largest eigenvalues, as columns."""
        size = len(self.eigenvalues)
        if n_vectors > size // 20:
            _, vectors = scipy.linalg.eigh_tridiagonal(self._diagonal, self._off_diagonal)
        else:
            _, vectors = scipy.linalg.eigh_tridiagonal(
                self._diagonal,
                self._off_diagonal,
                select="i",
                select_range=(size - n_vectors, size - 1),
            )
        eigenvectors = np.array(vectors[:, ::-1][:, :n_vectors], dtype=np.float64, order="F")
        if size > 1:
            reflectors, lwork = self._reflectors[1:, :-1], 64 * (n_vectors + 65)
            eigenvectors[1:] = scipy.linalg.lapack.dormqr(
                "L", "N", reflectors, self._tau, eigenvectors[1:], lwork
            )[0]
        return eigenvectors


def _normalize_signs(components: Floats) -> Floats:
    """Make each row's first entry of largest magnitude (to a relative 1e-9) positive."""
    signed = np.ascontiguousarray(components)
    thresholds = np.maximum(signed.max(axis=1), -signed.min(axis=1))[:, None] * (1 - 1e-9)
    pivot_columns = ((signed >= thresholds) | (signed <= -thresholds)).argmax(axis=1)
    signed *= np.sign(signed[np.arange(len(signed)), pivot_columns])[:, None]
    return signed
