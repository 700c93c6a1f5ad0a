"""Voice and face identification on Gaussian mixtures that learn from data with known errors."""

from importlib import import_module
from typing import TYPE_CHECKING

# Loaded now so that threadpoolctl finds the OpenMP library before the first fit.
from mmcore import _native

_EXPORTS = {
    "_estimator": ["ConvergenceWarning", "NotFittedError"],
    "features.cepstra": ["cepstra", "mfcc"],
    "features.face.detection": ["Face", "detect_faces"],
    "features.wiener": ["uncertain_mfcc"],
    "fusion": ["fuse"],
    "media.audio": ["read_audio"],
    "media.image": ["read_image"],
    "serialization.models": ["load", "save"],
    "mixture": ["GaussianMixture", "MixtureClassifier", "covariance_from_errors", "logpdf", "vq"],
    "mixture.bayesian": ["BayesianGaussianMixture"],
    "mixture.plot": ["plot_mixture", "plot_selection"],
    "mixture.selection": ["select_mixture"],
    "neighbors": ["KNeighborsClassifier", "knn"],
    "pca": ["PCA"],
    "scoring.plda": ["PLDA"],
    "recognizer.recognizer": ["Recognizer"],
    "datasets.records": ["Sample"],
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    from mmcore import metrics as metrics
    from mmcore._estimator import ConvergenceWarning as ConvergenceWarning
    from mmcore._estimator import NotFittedError as NotFittedError
    from mmcore.datasets.records import Sample as Sample
    from mmcore.features.cepstra import cepstra as cepstra
    from mmcore.features.cepstra import mfcc as mfcc
    from mmcore.features.face.detection import Face as Face
    from mmcore.features.face.detection import detect_faces as detect_faces
    from mmcore.features.wiener import uncertain_mfcc as uncertain_mfcc
    from mmcore.fusion import fuse as fuse
    from mmcore.media.audio import read_audio as read_audio
    from mmcore.media.image import read_image as read_image
    from mmcore.mixture import GaussianMixture as GaussianMixture
    from mmcore.mixture import MixtureClassifier as MixtureClassifier
    from mmcore.mixture import covariance_from_errors as covariance_from_errors
    from mmcore.mixture import logpdf as logpdf
    from mmcore.mixture import vq as vq
    from mmcore.mixture.bayesian import BayesianGaussianMixture as BayesianGaussianMixture
    from mmcore.mixture.plot import plot_mixture as plot_mixture
    from mmcore.mixture.plot import plot_selection as plot_selection
    from mmcore.mixture.selection import select_mixture as select_mixture
    from mmcore.neighbors import KNeighborsClassifier as KNeighborsClassifier
    from mmcore.neighbors import knn as knn
    from mmcore.pca import PCA as PCA
    from mmcore.recognizer.recognizer import Recognizer as Recognizer
    from mmcore.scoring.plda import PLDA as PLDA
    from mmcore.serialization.models import load as load
    from mmcore.serialization.models import save as save

    __version__: str
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name):
        """Import each public name on first use, so that importing mmcore costs little."""
        if name == "__version__":
            return import_module("importlib.metadata").version("mmcore-gmm")
        if name in ("fusion", "metrics"):
            return import_module(f"mmcore.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'mmcore' has no attribute {name!r}")
        with _native.import_lock:
            globals()[name] = getattr(import_module(f"mmcore.{_MODULE_BY_NAME[name]}"), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__", "fusion", "metrics"]
