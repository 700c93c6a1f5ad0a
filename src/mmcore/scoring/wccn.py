"""Within-class covariance normalization (WCCN), in low-rank form."""

import numpy as np

from mmcore._types import Array, Floats
from mmcore.pca import PCA

# Added to every within-class variance, as a fraction of their mean.
_SHRINKAGE = 0.3
_RETAINED_ENERGY = 0.999


def train_wccn(residuals: Floats) -> Array:
    """Return the principal directions of within-class variation, scaled for `apply_wccn`.

    Parameters
    ----------
    residuals : ndarray of shape (n_samples, n_features)
        Vectors less the means of their classes.

    Returns
    -------
    float32 ndarray of shape (n_components, n_features)
        The squared norm of a row is the fraction of that direction which is removed.
    """
    pca = PCA(energy=_RETAINED_ENERGY).fit(residuals)
    regularizer = _SHRINKAGE * pca.explained_variance_.sum() / residuals.shape[1]
    attenuation = 1 - np.sqrt(regularizer / (pca.explained_variance_ + regularizer))
    basis: Array = (np.sqrt(attenuation)[:, None] * pca.components_).astype(np.float32)
    return basis


def train_truncated_wccn(residuals: Array, rank: int, shrinkage: float) -> Array:
    """Return at most `rank` rows, as `train_wccn` does, which stand out from the other directions.

    `shrinkage` is added to every variance, as a fraction of their mean.
    """
    pca = PCA(min(rank, *residuals.shape)).fit(residuals)
    regularizer = shrinkage * residuals.var(axis=0).mean() + np.finfo(float).tiny
    variances = pca.explained_variance_ + regularizer
    attenuation = 1 - np.sqrt(variances.min() / variances)
    return np.asarray(np.sqrt(attenuation)[:, None] * pca.components_, dtype=np.float32)


def apply_wccn(vectors: Floats, basis: Array) -> Floats:
    """Whiten centered `vectors`, (n_samples, n_features), up to a common scale."""
    return np.asarray(vectors - vectors @ basis.T @ basis)
