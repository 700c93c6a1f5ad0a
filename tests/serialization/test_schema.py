"""The stored names are fixed, and the schema covers every argument and fitted attribute."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmcore import (
    PCA,
    PLDA,
    BayesianGaussianMixture,
    GaussianMixture,
    KNeighborsClassifier,
    MixtureClassifier,
    Recognizer,
    Sample,
    load,
    save,
)
from mmcore.serialization.archive import read_archive
from mmcore.serialization.schema import SCHEMA, import_object

MODEL_DIRECTORY = Path(__file__).parents[1] / "models_v1"
MODEL_PATHS = [path for path in sorted(MODEL_DIRECTORY.glob("*.npz")) if path.stem != "probe"]
EM_ARGUMENTS = (
    "n_components covariance_type tol reg_covar max_iter n_init init_params random_state n_threads"
)
FEATURES = "n_features_in_ feature_names_in_"
# The stored arguments and state. A name may be added, but never changed or removed.
STORED_NAMES = {
    "GaussianMixture": f"""{EM_ARGUMENTS} weights_init means_init precisions_init covariances_init
        fixed_weights fixed_means fixed_covariances warm_start verbose verbose_interval {FEATURES}
        covariance_type_ weights_ means_ covariances_ n_parameters_ fitted_with_errors_ converged_
        n_iter_ log_likelihood_history_ lower_bounds_ lower_bound_""",
    "MixtureClassifier": f"{EM_ARGUMENTS} {FEATURES} classes_ mixtures_",
    "KNeighborsClassifier": f"n_neighbors {FEATURES} rows_ classes_ row_classes_",
    "PCA": f"""n_components energy squared {FEATURES} n_components_ n_samples_ mean_ components_
        singular_values_ explained_variance_ explained_variance_ratio_ noise_variance_""",
    "Calibration": "centre spread log_slope threshold quality_range",
    "Recognizer": "recipe weight_ calibration_warning_",  # `migrate_state` reads the others.
    "Parameters": "weights means covariances n_threads",
    "Evidence": "variance calibration strength columns n_compared",
    "FrontEnd": "rate n_bands frame_duration hop_duration min_frequency max_frequency",
    "Background": "front_end mixture outline",
    "VoiceModel": "background shifts",
    "FaceDescriptor": "size cells directions extent blur contrast_radius shift zoom",
    "FaceModel": "descriptor mean nuisances gallery labels",
    "RobustVoice": "model evidence",
    "RobustFace": "model evidence",
    "ClassicVoice": "rate detector mixtures",
    "ClassicFace": "shape pca voters",
    # Since format 2.
    "Gallery": "voice face joint",
    "TemplateScorer": "background subjects templates",
    "JointScorers": "subjects voice face",
}
# A version 1 model gets the defaults of these.
ADDED_ARGUMENTS = ("covariance_prior", "variance_floor", "whiten")
TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["x", "y"])
IMAGES = np.random.default_rng(0).random((2, 8, 8))
FIT_FUNCTIONS = {
    "PLDA": lambda: PLDA().fit([[0], [1], [5], [7]], [0, 0, 1, 1]),
    "GaussianMixture": lambda: GaussianMixture().fit(TABLE, error_covariance=0.01),
    "BayesianGaussianMixture": lambda: BayesianGaussianMixture().fit(TABLE),
    "MixtureClassifier": lambda: MixtureClassifier(1).fit([TABLE, TABLE + 1], [0, 1]),
    "KNeighborsClassifier": lambda: KNeighborsClassifier(1).fit(TABLE, np.arange(20) % 2),
    "PCA": lambda: PCA().fit(TABLE),
    "Recognizer": lambda: Recognizer("classic").fit({"a": [Sample(image=i) for i in IMAGES]}),
}


def test_stored_names_are_fixed():
    actual = {name: {*schema.arguments, *schema.state} for name, schema in SCHEMA.items()}
    for name, keys in STORED_NAMES.items():
        assert set(keys.split()) <= actual[name]


@pytest.mark.parametrize("stored_name", SCHEMA)
def test_schema_has_every_constructor_argument(stored_name):
    schema = SCHEMA[stored_name]
    parameters = inspect.signature(import_object(schema.class_path)).parameters
    assert sorted(schema.arguments.values()) == sorted(set(parameters) - set(schema.transient))


@pytest.mark.parametrize("stored_name", [name for name in SCHEMA if SCHEMA[name].state])
def test_schema_has_every_fitted_attribute(stored_name):
    model = FIT_FUNCTIONS[stored_name]()
    attributes = {name for name in vars(model) if name.endswith("_") and name[0] != "_"}
    assert attributes
    assert attributes <= {*SCHEMA[stored_name].state.values(), *SCHEMA[stored_name].transient}


def inline_arrays(tree, arrays):
    if isinstance(tree, list):
        return [inline_arrays(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "array" in tree:
        return arrays[tree["array"]].dtype, arrays[tree["array"]].tolist()
    return {
        key: inline_arrays(value, arrays)
        for key, value in tree.items()
        if key not in ADDED_ARGUMENTS
    }


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
def test_saving_a_version_1_model_reproduces_its_tree(path, tmp_path):
    save(load(path), tmp_path / "copy")
    actual, expected = (inline_arrays(*read_archive(file)) for file in (tmp_path / "copy", path))
    if expected["class"] == "Recognizer":
        joint = actual["state"]["gallery_"]["arguments"]["joint"]["arguments"]
        actual = [actual["state"]["weight_"], joint["subjects"], joint["voice"], joint["face"]]
        expected = [expected["state"][key] for key in ("weight_", "people_", "voice_", "face_")]
    assert actual == expected
