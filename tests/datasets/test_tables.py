"""Tables as spreadsheets save them, and the roles of their columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mmcore.datasets.catalog import parse_catalog
from mmcore.datasets.tables import read_table

CLEAN = "name,x,y\nA,1234.5,-2\nB,0.25,\nC,3,4e-1\n"
EXPECTED = [[1234.5, -2], [0.25, np.nan], [3, 0.4]]


@pytest.fixture
def parse_text(tmp_path):
    def parse(text, encoding="utf-8", **options):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return parse_catalog(read_table(tmp_path / "table.csv"), **options)

    return parse


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n") + ",,,,\n\n",
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Survey 2024,,\nExported:,5,\n,,\n" + CLEAN,
        "# a, b and c\n# " + CLEAN,
        CLEAN.replace("1234.5", '"1,234.5"').replace("-2", "\u22122").replace(",\n", ",#N/A\n"),
        "name;x;y\nA;1.234,5;-2\nB;0,25;NA\nC;3;4E-01\n",
        "name  x   y\nA  1234.5 -2\nB  .25    nan\nC  +3     0.4\n",
        "date,x,y\n10.03.2024,1234.5,-2\n11.03.2024,0.25,\n1.4.24,3,0.4\n",
        ",source_id,x,y\n0,71,1234.5,-2\n1,15,0.25,\n2,99,3,0.4\n",
    ],
)
def test_variants_give_the_same_values(parse_text, text):
    catalog = parse_text(text)
    assert catalog.feature_names == ["x", "y"]
    assert_array_equal(catalog.values, EXPECTED)


@pytest.mark.parametrize("text", ["x\n1,5\n2,25\n", "Title\nx\n1.5\n2.25\n"])
def test_single_column(parse_text, text):
    catalog = parse_text(text)
    assert (catalog.feature_names, catalog.values.tolist()) == (["x"], [[1.5], [2.25]])


def test_errors_and_correlations_are_matched_by_name(parse_text):
    catalog = parse_text(
        "b_a_corr,A (mas),e_b,B,A Error,c,w\n0.5,7,3,8,2,9,4\n,5,,,1,6,2\n", weight_name="w"
    )
    assert catalog.feature_names == ["A (mas)", "B", "c"]
    assert_allclose(
        catalog.error_covariance, [[[4, 3, 0], [3, 9, 0], [0, 0, 0]], np.diag([1, 0, 0])]
    )
    assert_array_equal(catalog.weights, [4, 2])


def test_ambiguous_separator_requires_the_option(parse_text):
    text = "x;y\n1,234;5\n7;3\n"
    with pytest.raises(ValueError, match=r"line 2: '1,234' in column 'x' .* --decimal"):
        parse_text(text)
    assert [parse_text(text, decimal=each).values[0, 0] for each in ",."] == [1.234, 1234]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of numbers"),
        ("1.5,2\n3,4\n", "header of column names is required"),
        (CLEAN.replace("0.25", "O.25"), "line 3: 'O.25' in column 'x' is not a plain number"),
        ("x,y\n5,12%\n3,40%\n", "'12%' in column 'y'"),
        ("x,y\n5,12 kg\n3,40 kg\n", "'12 kg' in column 'y'"),
        ("x,y\nmm,kg\n5,12\n3,40\n", "line 2: 'mm'"),
        (CLEAN + "D,1\n", "line 5: it has 2 fields"),
        (CLEAN + "D,1,5,2\n", "line 5: it has 4 fields"),
        (CLEAN + "Total,1237.75,-1.6\n", "line 5: 'Total' is a summary row"),
        (CLEAN.replace("0.25", "inf"), "line 3: 'inf' in column 'x' is infinite"),
        ("x,x\n5,3\n7,9\n", "distinct names"),
        ("x,x_error\n5,1\n7,\n", "line 3: '' in column 'x_error' must be a standard error"),
        ("x,y_error\n5,3\n7,3\n", "'y_error' is named like an error"),
        ("x [m],x_error [mm]\n5,1\n7,1\n", "must have the same unit"),
        ("x,y,e_x,e_y,x_y_corr\n5,3,1,1,2\n", "must be a correlation"),
    ],
)
def test_invalid_table_names_the_cause(parse_text, text, message):
    with pytest.raises(ValueError, match=message):
        parse_text(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_require_the_option(parse_text, tmp_path, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        parse_text(CLEAN.replace("A", "é"), encoding)
    assert read_table(tmp_path / "table.csv", encoding).rows[0][0] == "é"


def test_distinct_integers_named_like_an_id_are_not_fitted(parse_text):
    catalog = parse_text("objid,lipid,acid,x,x_unc\n1237648,5,0.5,1,0.1\n1237123,5,0.7,2,0.2\n")
    assert catalog.feature_names == ["lipid", "acid", "x"]
    assert_allclose(catalog.error_covariance[:, 2], [0.01, 0.04])


@pytest.mark.parametrize("names", ["x_err1,x_err2", "xerr1,xerr2", "x_error_upper,x_error_lower"])
def test_asymmetric_errors_are_not_fitted_as_values(parse_text, names):
    with pytest.raises(ValueError, match="asymmetric error"):
        parse_text(f"x,{names}\n1.5,0.1,-0.1\n2.5,0.2,-0.1\n")
