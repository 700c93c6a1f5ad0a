"""Plots of a mixture and its data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mmcore._tables import stack_table_columns
from mmcore._validation import as_2d_array
from mmcore.mixture.base import BaseMixture
from mmcore.mixture.parameters import as_matrices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

MAX_SCATTER_POINTS = 20_000


def plot_mixture(
    model: BaseMixture,
    X: ArrayLike | None = None,
    *,
    features: tuple[int | str, int | str] = (0, 1),
    ax: Axes | None = None,
    color: ColorType | None = None,
    label: str | None = None,
) -> Axes:
    """Plot each component's two-sigma ellipse over `X`. Line width increases with the weight.

    A mixture of one feature is drawn as its density over a histogram.

    Parameters
    ----------
    model : GaussianMixture or BayesianGaussianMixture
    X : array_like of shape (n_samples, n_features), optional
        Samples to plot, subsampled to at most 20,000.
    features : pair of int or str, default (0, 1)
        The indices or column names of the features on the horizontal and vertical axes.
    ax : matplotlib.axes.Axes, optional
        By default, pyplot's current axes.
    color, label : optional
        The mixture's colour, and its name in a legend.

    Returns
    -------
    matplotlib.axes.Axes
    """
    n_features = model._get_parameters().means.shape[1]
    if np.ndim(features) != 1 or (n_features > 1 and len(features) != 2):
        raise ValueError(f"features must be a pair of indices or column names, not {features!r}")
    feature_indices = model._validate_feature_indices(features[: min(n_features, 2)])
    marginal = model.marginal(feature_indices)
    parameters = marginal._get_parameters()
    ax = _get_axes(ax)
    if X is not None:
        samples = as_2d_array(stack_table_columns(X, "X"), "X")
        model._check_features(X, samples.shape[1])
        points = samples[:: -(-len(samples) // MAX_SCATTER_POINTS), feature_indices]
        if n_features == 1:
            ax.hist(points[np.isfinite(points)], bins=60, density=True, color="0.8")
        else:
            x, y = points.T
            ax.scatter(x, y, s=5, color="0.6", alpha=0.6, linewidths=0, rasterized=True)

    if n_features == 1:
        grid = np.unique(parameters.means + np.sqrt(parameters.variances) * np.linspace(-4, 4, 200))
        ax.plot(grid, np.exp(marginal.score_samples(grid[:, None])), color=color, label=label)
    else:
        angles = np.linspace(0, 2 * np.pi, 120)
        cholesky_factors = np.linalg.cholesky(as_matrices(parameters.covariances))
        ellipses = parameters.means[:, :, None] + 2 * cholesky_factors @ [
            np.cos(angles),
            np.sin(angles),
        ]
        line_widths = 0.7 + 1.3 * parameters.weights / parameters.weights.max()
        for ellipse, line_width in zip(ellipses, line_widths, strict=True):
            color = ax.plot(*ellipse, color=color, lw=line_width, label=label)[0].get_color()
            label = None
    names = getattr(marginal, "feature_names_in_", ())
    for axis, name in zip((ax.xaxis, ax.yaxis), names, strict=False):
        axis.set_label_text(name, parse_math=False)
    return ax


def plot_selection(model: BaseMixture, *, ax: Axes | None = None) -> Axes:
    """Plot the criterion of `select_mixture` against the component count, for each covariance type.

    Parameters
    ----------
    model : GaussianMixture
        The result of `select_mixture`. Its own point is circled.
    ax : matplotlib.axes.Axes, optional
        By default, pyplot's current axes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if (results := getattr(model, "selection_results_", None)) is None:
        raise ValueError("model has no selection_results_: pass the result of select_mixture")
    ax = _get_axes(ax)
    criterion = results.dtype.names[-2]
    for covariance_type in dict.fromkeys(results["covariance_type"].tolist()):
        rows = results[results["covariance_type"] == covariance_type]
        ax.plot(rows["n_components"], rows[criterion], marker=".", label=covariance_type)
    best = results[results["selected"]]
    ax.scatter(best["n_components"], best[criterion], s=120, facecolors="none", edgecolors="black")
    is_held_out = criterion == "held_out"
    label = "held-out log-likelihood of a row" if is_held_out else criterion.upper()
    ax.set(
        xlabel="components", ylabel=f"{label} ({'higher' if is_held_out else 'lower'} is better)"
    )
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def _get_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()
