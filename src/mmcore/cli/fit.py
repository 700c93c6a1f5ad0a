"""The subcommand that fits a mixture to a table."""

import csv
import re
import tempfile
import warnings
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mmcore.cli.options import OutputDirectoryOption
from mmcore.cli.terminal import print_line, print_table

if TYPE_CHECKING:
    from mmcore.datasets.catalog import Catalog
    from mmcore.mixture import GaussianMixture

MODEL_FILENAME = "model.npz"
MAX_COMPONENTS = 4096
MAX_LISTED_LINES = 20

CovarianceType = StrEnum("CovarianceType", "full tied diag spherical")
Criterion = StrEnum("Criterion", "bic icl aic held_out")


def fit_table(
    path: Annotated[Path, Argument(metavar="TABLE", help="A CSV file with a header.")],
    output_directory: OutputDirectoryOption = Path("mmcore-fit"),
    columns: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="By default, all numeric columns but identifiers and errors.",
        ),
    ] = None,
    components: Annotated[
        str, Option(metavar="K|MIN-MAX", help="The component count, or a range to select from.")
    ] = "1-9",
    covariance_type: Annotated[
        CovarianceType | None, Option(help="By default, it is selected too.")
    ] = None,
    criterion: Annotated[Criterion, Option(help="What selects the mixture.")] = Criterion.bic,
    weights: Annotated[
        str | None, Option(metavar="COLUMN", help="A column of frequency weights.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar=".|,", help="The decimal separator, where it is ambiguous.")
    ] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="The file's text encoding.")] = "utf-8",
) -> None:
    """Fit a Gaussian mixture to a table, and label and denoise its rows.

    The column A_error holds the standard errors of A, and A_B_corr the correlations of two errors.
    """
    counts = _parse_counts(components)
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be . or , and not {decimal!r}")
    _check_output(path, output_directory)
    from mmcore.datasets.catalog import parse_catalog
    from mmcore.datasets.tables import read_table
    from mmcore.report.blocks import Table
    from mmcore.report.output import write_report
    from mmcore.report.table_fit import build_table_report
    from mmcore.serialization.models import save

    names = None if columns is None else next(csv.reader([columns], skipinitialspace=True))
    if names == []:
        raise ValueError("--columns must name at least one column")
    catalog = parse_catalog(read_table(path, encoding), names, weights, decimal)
    types = [each.value for each in CovarianceType if covariance_type in (None, each)]
    model = _select_model(catalog, counts, types, criterion.value)
    report = build_table_report(catalog, model)
    with tempfile.TemporaryDirectory() as directory:
        save(model, model_path := Path(directory, MODEL_FILENAME))
        write_report(report, output_directory, {MODEL_FILENAME: model_path.read_bytes()})
    description, component_table = report.blocks[:2]
    assert isinstance(component_table, Table)
    print_line(str(description))
    print_table(component_table)
    print_line(f"Wrote {MODEL_FILENAME}, rows.csv, corner.png and report.pdf to {output_directory}")


def _select_model(
    catalog: "Catalog", counts: range, types: list[str], criterion: str
) -> "GaussianMixture":
    """Run `select_mixture`, with line numbers and column names in its errors and warnings."""
    import numpy as np

    from mmcore.mixture.selection import select_mixture

    path, line_numbers, names = (
        catalog.table.path,
        catalog.table.line_numbers,
        catalog.feature_names,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "rows .* are gross outliers")
            model = select_mixture(
                catalog.values,
                counts,
                types,
                criterion,
                error_covariance=catalog.error_covariance,
                sample_weight=catalog.weights,
            )
    except ValueError as error:
        message = re.sub(r"\brow (\d+)", lambda m: f"line {line_numbers[int(m[1])]}", str(error))
        message = re.sub(r"\bfeature (\d+)", lambda m: repr(names[int(m[1])]), message)
        raise ValueError(f"{path}: {message.partition('. The errors must')[0]}") from None
    if lines := [line_numbers[index] for index in model.outlier_indices_[:MAX_LISTED_LINES]]:
        message = (
            f"gross outliers were left out of the fit, and are marked in rows.csv: lines {lines}"
        )
        warnings.warn(message, stacklevel=1)
    model.feature_names_in_ = np.array(names, dtype=object)
    return model


def _parse_counts(text: str) -> range:
    if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip()):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= MAX_COMPONENTS:
            return range(first, last + 1)
    raise ValueError(
        f"--components must be a count from 1 to {MAX_COMPONENTS}, or a range such as 2-6, "
        f"not {text!r}"
    )


def _check_output(path: Path, output_directory: Path) -> None:
    """Raise unless the report can be written, and would neither replace nor delete the input."""
    from mmcore.report.output import check_output_directory, read_manifest

    path.stat()
    check_output_directory(output_directory)
    for name in read_manifest(output_directory) | {"rows.csv", "components.csv", "selection.csv"}:
        if (output_path := output_directory / name).exists() and output_path.samefile(path):
            raise ValueError(f"{path}: the output would replace this input; choose another --out")
