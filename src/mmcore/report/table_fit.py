"""The report of a mixture that was fitted to a table."""

import re
from collections import UserString
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mmcore._types import Floats, Indices
from mmcore.datasets.catalog import Catalog
from mmcore.mixture import GaussianMixture
from mmcore.mixture.parameters import as_matrices
from mmcore.mixture.plot import plot_mixture, plot_selection
from mmcore.report.blocks import Block, Plot, Report, Table, format_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_CORNER_FEATURES = 6
_SIGNED_NUMBER = re.compile(r" *[+-][\d.,]+([eE][+-]?\d+)? *")


def build_table_report(catalog: Catalog, model: GaussianMixture) -> Report:
    """Return the components, the candidates, a corner plot and a table of per-row results."""
    names, parameters = catalog.feature_names, model._get_parameters()
    results = vars(model)["selection_results_"]
    criterion = results.dtype.names[-2]
    components = Table(
        "components",
        "Each component's weight and mean",
        {"component": "d", "weight": ".3f", **{f"mean {name}": ".5g" for name in names}},
        [
            [k, *row]
            for k, row in enumerate(np.column_stack([model.weights_, model.means_]).tolist())
        ],
    )
    candidates = Table(
        "selection",
        "The candidates",
        {
            name: {"U": "", "f": ".6g"}.get(results.dtype[name].kind, "d")
            for name in results.dtype.names
        },
        [[None if cell != cell else cell for cell in row] for row in results.tolist()],
        max_rows=0,
    )
    shown = min(len(names), MAX_CORNER_FEATURES)
    caption = "The rows, and each component's two-sigma ellipse without the errors"
    if shown < len(names):
        caption += f", for the first {shown} columns"
    draw_corner = partial(_draw_corner, catalog, model, shown)
    blocks: list[Block] = [
        _describe_fit(catalog, model),
        components,
        Plot("corner", caption, draw_corner, height=min(6.7, 2 + 1.5 * shown)),
        Plot("selection", "The criterion of each candidate", lambda f: _draw_selection(model, f)),
        candidates,
        _create_row_table(catalog, model),
    ]
    summary = {
        "columns": names,
        "error_columns": [catalog.table.names[column] for column in catalog.error_columns],
        "n_rows": len(catalog.values),
        "n_components": model.n_components,
        "covariance_type": model.covariance_type,
        "criterion": criterion,
        "criterion_value": results[criterion][results["selected"]][0],
        "weights": model.weights_,
        "means": model.means_,
        "covariances": as_matrices(parameters.covariances),
        "outlier_indices": model.outlier_indices_,
    }
    return Report("Gaussian mixture", catalog.table.path.name, blocks, summary)


def _describe_fit(catalog: Catalog, model: GaussianMixture) -> str:
    names = catalog.table.names
    used = {*catalog.feature_columns, *catalog.error_columns}
    errors = ", ".join(names[column] for column in catalog.error_columns)
    others = ", ".join(name for column, name in enumerate(names) if name and column not in used)
    return (
        f"Fitted {format_count(model.n_components, f'{model.covariance_type} component')} to "
        f"{format_count(len(catalog.values), 'row')} of {', '.join(catalog.feature_names)}. "
        f"Errors: {errors or 'none'}. Other columns: {others or 'none'}."
    )


def _create_row_table(catalog: Catalog, model: GaussianMixture) -> Table:
    """Return the input's cells as they were, followed by each row's results."""
    table, values, errors = catalog.table, catalog.values, catalog.error_covariance
    responsibilities = model.predict_proba(values, error_covariance=errors)
    means, covariances = model.denoise(values, error_covariance=errors)
    stds = np.sqrt(np.maximum(covariances.diagonal(0, 1, 2), 0))
    is_exact = ~np.isnan(values)
    if errors is not None:
        is_exact &= (errors.diagonal(0, 1, 2) if errors.ndim == 3 else errors) == 0
    added: dict[str, Floats | Indices] = {
        "component": responsibilities.argmax(axis=1),
        "probability": responsibilities.max(axis=1),
        "log_density": model.score_samples(values, error_covariance=errors),
        "outlier": np.isin(np.arange(len(values)), model.outlier_indices_).astype(np.intp),
    }
    for index, name in enumerate(catalog.feature_names):
        added[f"{name}_denoised"] = np.where(is_exact[:, index], values[:, index], means[:, index])
        added[f"{name}_denoised_error"] = np.where(is_exact[:, index], 0, stds[:, index])
    results = zip(*(column.tolist() for column in added.values()), strict=True)
    rows = [[*map(_keep_sign, cells), *row] for cells, row in zip(table.rows, results, strict=True)]
    titles = _make_distinct([*table.names, *added])
    return Table("rows", "Each row's results", dict.fromkeys(titles, ""), rows, max_rows=0)


def _keep_sign(cell: str) -> Any:
    """Return a signed number as text of a type that the CSV writer doesn't escape as a formula."""
    return UserString(cell) if _SIGNED_NUMBER.fullmatch(cell) else cell


def _make_distinct(names: list[str]) -> Iterator[str]:
    """Yield the names, with a numeric suffix on each repetition."""
    used: set[str] = set()
    for name in names:
        candidates = (f"{name}_{number}" for number in range(2, len(names) + 2))
        title = (
            next(c for c in candidates if c not in used and c not in names)
            if name in used
            else name
        )
        used.add(title)
        yield title


def _draw_selection(model: GaussianMixture, figure: "Figure") -> None:
    plot_selection(model, ax=figure.subplots())


def _draw_corner(catalog: Catalog, model: GaussianMixture, size: int, figure: "Figure") -> None:
    """Draw each feature's density, and below them each pair of features."""
    from mmcore.report.figures import COLORS, format_label

    values = np.delete(catalog.values, model.outlier_indices_, axis=0)[:, :size]
    low, high = np.nanquantile(values, [0.005, 0.995], axis=0)
    margins = np.where(high > low, 0.1 * (high - low), np.maximum(abs(high), 1) / 2)
    limits = np.column_stack([low - margins, high + margins])
    values = np.where((limits[:, 0] <= values) & (values <= limits[:, 1]), values, np.nan)
    grid = figure.add_gridspec(size, size)
    for row, column in zip(*np.tril_indices(size), strict=True):
        axes = figure.add_subplot(grid[int(row), int(column)])
        features = [column] if row == column else [column, row]
        marginal = model.marginal(features)
        plot_mixture(marginal, values[:, features], ax=axes, color=COLORS[0])
        x_label, y_label = (format_label(catalog.feature_names[i]) for i in (column, row))
        axes.set(xlim=limits[column], xlabel=x_label, ylabel=y_label)
        axes.locator_params(nbins=4)
        axes.label_outer()
        if row == column:
            axes.set(yticks=[], ylabel="")
        else:
            axes.set_ylim(limits[row])
