"""The interfaces of back ends, and of the encoders behind `EmbeddingBackend`."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from mmcore._types import Array, Floats, Indices

Waveform: TypeAlias = tuple[Floats, float]  # Mono samples and their rate in Hz.

_Media_contra = TypeVar("_Media_contra", contravariant=True)
_Media = TypeVar("_Media")
_Parameters = TypeVar("_Parameters")
_Features = TypeVar("_Features")
_Background = TypeVar("_Background")
_Representation = TypeVar("_Representation")
_Template = TypeVar("_Template")
_Gallery = TypeVar("_Gallery")


class Backend(
    Protocol[_Media_contra, _Features, _Background, _Representation, _Template, _Gallery]
):
    """One method of comparing the media of one modality.

    A back end is immutable and holds only its configuration. What it learns from a population (the
    background) and what it stores about subjects (templates, joined into a gallery) are separate
    values that the caller passes back in. All of these types are opaque to the caller.
    """

    def extract_features(self, media: _Media_contra, /) -> _Features | None:
        """Return the features of a `Waveform` or a gray image, or None if it has no usable content.

        Features do not depend on a background, so one extraction serves several backgrounds.
        """

    def measure_quality(self, features: _Features, /) -> Floats:
        """Return the quality measures that calibration uses, of shape (n_measures,)."""

    def train_background(self, features: Sequence[_Features], labels: Indices, /) -> _Background:
        """Train on a population. `labels` holds each item's subject, from 0 and without gaps."""

    def compute_representation(
        self, background: _Background, features: _Features, /
    ) -> _Representation:
        """Return the form in which an item is enrolled or scored: frames, statistics or vectors."""

    def enroll_subject(
        self, background: _Background, representations: Sequence[_Representation], /
    ) -> _Template:
        """Return one subject's template, which depends on no other subject's items."""

    def build_gallery(self, background: _Background, templates: Sequence[_Template], /) -> _Gallery:
        """Join the templates of all subjects, and precompute what scoring needs of them."""

    def score_probes(
        self, background: _Background, gallery: _Gallery, probes: Sequence[_Representation], /
    ) -> Floats:
        """Return raw scores of shape (n_probes, n_templates), where higher is more similar.

        This takes the whole gallery, because k-NN votes depend on all of it.
        """


AnyBackend: TypeAlias = Backend[Any, Any, Any, Any, Any, Any]


class ScoringBackend(Protocol):
    """The steps of `Backend` that scoring needs, for a method that only scores stored templates."""

    def extract_features(self, media: Any, /) -> Any | None:
        """As in `Backend`."""

    def measure_quality(self, features: Any, /) -> Floats:
        """As in `Backend`."""

    def compute_representation(self, background: Any, features: Any, /) -> Any:
        """As in `Backend`."""

    def score_probes(self, background: Any, gallery: Any, probes: Sequence[Any], /) -> Floats:
        """As in `Backend`."""


class Encoder(Protocol[_Media, _Features, _Parameters]):
    """Maps one sample to vectors whose cosine is high between samples of one subject.

    An encoder is immutable and holds only its configuration. `EmbeddingBackend` adds centering,
    score normalization and templates, and `recognizer.training` adds calibration.
    """

    def extract_features(self, media: _Media, /) -> _Features | None:
        """Return what does not depend on trained parameters, or None if `media` is unusable.

        Training keeps the features of all samples, so a pretrained network runs here.
        """

    def measure_quality(self, features: _Features, /) -> Floats:
        """Return a few measures, (n_measures,), in which a score's reliability is about linear."""

    def augment_media(self, media: _Media, rng: np.random.Generator, /) -> _Media:
        """Return a randomly degraded copy of `media`, for training and calibration."""

    def train_parameters(self, features: Sequence[_Features], labels: Indices, /) -> _Parameters:
        """Train on a population, or return None if there is nothing to train.

        `labels` holds each item's subject, from 0 and without gaps. Augmented copies are included.
        """

    def compute_vectors(self, parameters: _Parameters, features: _Features, /) -> Array:
        """Return vectors of any length, of shape ([[n_parts,] n_views,] n_features).

        Views are alternatives, such as shifted crops: the first is enrolled, and a probe's best one
        is scored. Parts are pieces of a long sample, whose scores are averaged.
        """


AnyEncoder: TypeAlias = Encoder[Any, Any, Any]
