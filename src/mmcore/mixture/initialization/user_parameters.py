"""Parsing of an estimator's ``*_init`` and ``fixed_*`` hyperparameters."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from mmcore._types import Array, Floats
from mmcore._validation import as_finite_array, as_numeric_array
from mmcore.mixture.m_step.update import FixedMasks
from mmcore.mixture.parameters import (
    MixtureParameters,
    invert_covariances,
    validate_covariances,
    validate_weights,
)

PARAMETER_NAMES = FixedMasks._fields  # "weights", "means" and "covariances"


class InitializationOptions(Protocol):
    """The hyperparameters that this module reads, as documented in `GaussianMixture`."""

    n_components: int
    covariance_type: str
    weights_init: ArrayLike | None
    means_init: ArrayLike | None
    precisions_init: ArrayLike | None
    covariances_init: ArrayLike | None
    fixed_weights: ArrayLike | None
    fixed_means: ArrayLike | None
    fixed_covariances: ArrayLike | None


def parse_initial_parameters(options: InitializationOptions, n_features: int) -> dict[str, Floats]:
    """Return the initial values that are not None, by their field of `MixtureParameters`."""
    shape, initial = (options.n_components, n_features), {}
    if options.weights_init is not None:
        initial["weights"] = validate_weights(options.weights_init, "weights_init", shape[0])
    if options.means_init is not None:
        initial["means"] = as_finite_array(options.means_init, "means_init", shape)
    for name in ("precisions_init", "covariances_init"):
        if (values := getattr(options, name)) is None:
            continue
        if "covariances" in initial:
            raise ValueError("pass precisions_init or covariances_init, not both")
        matrices = validate_covariances(values, name, options.covariance_type, shape)
        inverses = invert_covariances(matrices, name)  # also checks positive definiteness
        initial["covariances"] = inverses if name == "precisions_init" else matrices
    return initial


def parse_variance_floor(variance_floor: ArrayLike | None, n_features: int) -> Floats | None:
    """Return the floor of each feature, (n_features,), or None."""
    if variance_floor is None:
        return None
    floor = as_numeric_array(variance_floor, "variance_floor")
    floor = np.full(n_features, floor) if floor.ndim == 0 else floor
    floor = as_finite_array(floor, "variance_floor", (n_features,))
    if floor.min() < 0:
        raise ValueError(f"variance_floor must be at least 0, but its minimum is {floor.min()}")
    return floor


def parse_fixed_masks(
    options: InitializationOptions, initial_names: Collection[str]
) -> FixedMasks | None:
    """Return the masks of the fixed components, or None if nothing is fixed.

    Only a parameter in `initial_names`, which has an initial value, may be fixed.
    """
    masks = np.zeros((len(PARAMETER_NAMES), options.n_components), bool)
    for mask, name in zip(masks, PARAMETER_NAMES, strict=True):
        selection = getattr(options, f"fixed_{name}")
        if selection is None or not np.size(selection):
            continue
        try:
            mask[np.asarray(selection)] = True
        except IndexError as error:
            raise ValueError(f"fixed_{name} must be component indices or a mask: {error}") from None
        if mask.any() and name not in initial_names:
            raise ValueError(f"fixed_{name} requires {name}_init, which gives the fixed values")
    if options.covariance_type == "tied" and masks[2].any() and not masks[2].all():
        raise ValueError("with covariance_type='tied', fixed_covariances must select all or none")
    return FixedMasks(*masks) if masks.any() else None


def count_fixed_components(
    options: InitializationOptions, parameters: MixtureParameters
) -> list[int]:
    """Return the number of fixed weights, means and covariances among assigned `parameters`.

    If components were added or removed, the indices in ``fixed_*`` no longer apply. A component
    then counts as fixed if its value equals the initial value of a fixed component.
    """
    masks = parse_fixed_masks(options, PARAMETER_NAMES)
    if masks is None:
        return []
    n_components, n_features = parameters.means.shape
    if n_components == options.n_components:
        return [int(mask.sum()) for mask in masks]
    initial = parse_initial_parameters(options, n_features)
    return [
        n_components
        if mask.all()
        else _count_matches(
            getattr(parameters, name), initial[name][mask] if name in initial else ()
        )
        for name, mask in zip(PARAMETER_NAMES, masks, strict=True)
    ]


def _count_matches(values: Array, fixed_values: Collection[Array]) -> int:
    """Return how many `values` equal a fixed value, counting each fixed value at most once."""
    unmatched = list(values)
    for fixed_value in fixed_values:
        for index, value in enumerate(unmatched):
            if np.array_equal(value, fixed_value):
                del unmatched[index]
                break
    return len(values) - len(unmatched)
