"""``mmcore fit``, compared with the Python API."""

import csv

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from typer.testing import CliRunner

from mmcore import covariance_from_errors, load, select_mixture
from mmcore.cli.app import app


def run_fit(*arguments):
    return CliRunner().invoke(app, ["fit", *map(str, arguments)], catch_exceptions=False)


def test_stars_match_the_api(data, tmp_path):
    path = data / "stars/gaia_dr3.csv"
    assert run_fit(path, "--out", tmp_path, "--components", "2-4").exit_code == 0
    stars = np.genfromtxt(path, delimiter=",", skip_header=1)
    X, errors = stars[:, 1:4], covariance_from_errors(stars[:, 4:7], stars[:, 7:10])
    expected = select_mixture(X, range(2, 5), error_covariance=errors)
    assert_allclose(load(tmp_path / "model.npz").means_, expected.means_)
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert_array_equal(rows["component"], expected.predict(X, error_covariance=errors))
    means, covariances = expected.denoise(X, error_covariance=errors)
    assert_allclose(rows["pmra_denoised"], means[:, 1])
    assert_allclose(rows["pmra_denoised_error"] ** 2, covariances[:, 1, 1])


def test_other_columns_stay_text_and_the_input_is_never_replaced(tmp_path):
    labels = ["007", "=1+1", "-5", "Zoë, B", "1E5", *"abcdefghijklmno"] * 3
    values = np.random.default_rng(0).normal([-9, 9] * 30).round(3).astype(str)
    values[3], values[4] = "", "1e9"
    path, output_directory = tmp_path / "table.csv", tmp_path / "output"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("component", "$x$"), *zip(labels, values, strict=True)])
    with pytest.warns(UserWarning, match=r"outliers .* lines \[6\]"):
        result = run_fit(path, "--out", output_directory)
    assert "Fitted 2 " in result.output
    rows = pd.read_csv(output_directory / "rows.csv", dtype=str, keep_default_na=False)
    assert list(rows["component"]) == [label.replace("=", "'=") for label in labels]
    assert list(rows["$x$"]) == list(values)
    assert list(rows["component_2"][6:]) == list(rows["component_2"][:2]) * 27
    assert float(rows["$x$_denoised_error"][3]) > 5
    Image.open(output_directory / "corner.png").verify()

    content = (output_directory / "rows.csv").read_bytes()
    with pytest.raises(ValueError, match="would replace this input"):
        run_fit(output_directory / "rows.csv", "--out", output_directory)
    assert (output_directory / "rows.csv").read_bytes() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--components", "3-1"], "--components must be"),
        (["--columns", "x,q"], "'q' is not exactly one of the columns"),
        (["--encoding", "none"], "not a known text encoding"),
        (["--components", "1"], "error_covariance .* in line 3"),
    ],
)
def test_invalid_input_writes_nothing(tmp_path, options, message):
    path = tmp_path / "table.csv"
    header = "x,y,z,e_x,e_y,e_z,x_y_corr,x_z_corr,y_z_corr"
    path.write_text(f"{header}\n5,2,3,1,1,1,0,0,0\n4,6,7,1,1,1,0.9,0.9,-0.9\n")
    with pytest.raises(ValueError, match=message):
        run_fit(path, "--out", tmp_path / "output", *options)
    assert not (tmp_path / "output").exists()
