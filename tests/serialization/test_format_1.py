"""Version 1 files, made from synthetic data, keep their scores and are validated on load."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from model_edits import load_edits

from mmcore import Sample, load, save
from mmcore.features.face.detection import CascadeFaceDetector
from mmcore.serialization.archive import read_archive, write_archive

MODEL_DIRECTORY = Path(__file__).parents[1] / "models_v1"
ROWS = np.array([[0.0, 1.0], [3.5, 4.0], [2.0, 2.0]])


def score_probe(recognizer):
    with np.load(MODEL_DIRECTORY / "probe.npz") as probe:
        scores = recognizer.score([Sample((probe["clip"], 16_000), probe["face"])])
    return np.concatenate([scores.audio, scores.image])


SCORERS = {
    "mixture": lambda model: model.score_samples(ROWS),
    "classifier": lambda model: model.log_likelihood([ROWS]),
    "neighbours": lambda model: model.predict_proba(ROWS),
    "pca": lambda model: model.transform(ROWS),
    "calibration": lambda model: model.llr(ROWS),
    "robust": score_probe,
    "classic": score_probe,
}
RECIPES = ["robust", "classic"]


@pytest.mark.parametrize("kind", SCORERS)
def test_version_1_file_gives_its_recorded_scores(kind, tmp_path):
    expected = json.loads((MODEL_DIRECTORY / "scores.json").read_text())[kind]
    model = load(MODEL_DIRECTORY / f"{kind}.npz")
    np.testing.assert_allclose(SCORERS[kind](model), expected, rtol=1e-3, atol=1e-3)
    save(model, tmp_path / "again")
    np.testing.assert_array_equal(SCORERS[kind](load(tmp_path / "again")), SCORERS[kind](model))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", SCORERS)
def test_edited_file_with_a_valid_checksum_works_or_is_rejected(kind, monkeypatch):
    # No face is detected in the probe, and searching for one would take most of the time.
    monkeypatch.setattr(CascadeFaceDetector, "__call__", lambda detector, image: [])
    shape = SCORERS[kind](load(MODEL_DIRECTORY / f"{kind}.npz")).shape
    for model in load_edits(*read_archive(MODEL_DIRECTORY / f"{kind}.npz")):
        try:
            scores = SCORERS[kind](model)
        except ValueError:
            # An estimator checks its arguments when it uses them. A recognizer has no such errors.
            assert kind not in RECIPES
        else:
            assert len(scores) == shape[0]
            if kind in RECIPES:
                is_absent = [model.voice_ is None, model.face_ is None]
                assert np.isnan(scores).any(axis=1).tolist() == is_absent


@pytest.mark.parametrize("kind", RECIPES)
def test_recognizer_with_inconsistent_members_is_rejected(kind, tmp_path):
    tree, arrays = read_archive(MODEL_DIRECTORY / f"{kind}.npz")
    tree["state"]["people_"]["tuple"].append("Dune")
    write_archive(tmp_path / "edited", tree, arrays)
    with pytest.raises(ValueError, match=r"has shape \(3,\), but \(4,\) is expected"):
        load(tmp_path / "edited")


@pytest.mark.parametrize("kind", ["mixture", "classifier", *RECIPES])
def test_singular_covariance_error_names_the_path_and_the_cause(kind, tmp_path):
    tree, arrays = read_archive(MODEL_DIRECTORY / f"{kind}.npz")
    indices = re.findall(r'"covariances_?": {"array": (\d+)}', json.dumps(tree))
    assert indices
    for index in map(int, indices):
        covariances = arrays[index]
        singular = [np.zeros_like(covariances)]
        if kind == "robust":  # These have a Cholesky factor, but are singular to working precision.
            singular += [1e-300 * covariances, 1 + 1e-14 * covariances]
        for edited in singular:
            write_archive(
                tmp_path / "edited", tree, [*arrays[:index], edited, *arrays[index + 1 :]]
            )
            with pytest.raises(ValueError, match=r"edited: .*covariance of component \d+"):
                load(tmp_path / "edited")
