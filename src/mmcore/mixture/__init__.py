"""Gaussian mixtures: immutable parameters, statistics that add, and an update between them."""

from mmcore.mixture.classifier import MixtureClassifier
from mmcore.mixture.data.error_covariance import covariance_from_errors
from mmcore.mixture.density import logpdf
from mmcore.mixture.gaussian import GaussianMixture
from mmcore.mixture.initialization.kmeans import vq

__all__ = ["GaussianMixture", "MixtureClassifier", "covariance_from_errors", "logpdf", "vq"]
