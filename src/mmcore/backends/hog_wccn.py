"""The HOG-WCCN face back end: cosine scores of HOG descriptors after WCCN."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mmcore._types import Array, Floats, Indices
from mmcore.features.face.hog import HogDescriptor, is_blank, normalize_length
from mmcore.scoring.cosine import compute_class_means, score_class_means, score_nearest_neighbor
from mmcore.scoring.wccn import apply_wccn, train_wccn

_MAX_WCCN_IMAGES = 500


@dataclass(frozen=True, eq=False)
class WccnProjection:
    """The population mean (n_features,), and the basis (n_components, n_features) of WCCN."""

    mean: Floats
    basis: Array

    def project_descriptors(self, descriptors: Array) -> Floats:
        """Center, whiten and length-normalize rows of descriptors."""
        return normalize_length(apply_wccn(descriptors - self.mean, self.basis))


@dataclass(frozen=True, eq=False)
class FaceGallery:
    """The projected descriptors (n_images, n_features), and the template index of each."""

    vectors: Floats
    labels: Indices


@dataclass(frozen=True)
class HogWccnBackend:
    """Features and representations are an image's augmented descriptors, (27, n_features)."""

    descriptor: HogDescriptor = field(default_factory=HogDescriptor)

    def extract_features(self, image: Floats) -> Array | None:
        """Return the augmented descriptors, or None if `image` is blank."""
        return None if is_blank(image) else self.descriptor.compute_augmented_descriptors(image)

    def measure_quality(self, features: Array) -> Floats:
        """Return no measures."""
        return np.empty(0)

    def train_background(self, features: Sequence[Array], labels: Indices) -> WccnProjection:
        """Learn how descriptors vary within a subject, through lighting, pose and cropping.

        The augmented descriptors supply such variation even with one image per subject.
        """
        image_means = np.array([rows.mean(axis=0, dtype=np.float64) for rows in features])
        subject_means = compute_class_means(image_means, labels)
        stride = -(-len(features) // _MAX_WCCN_IMAGES)
        residuals = np.array(features[::stride]) - subject_means[labels[::stride], None]
        return WccnProjection(subject_means.mean(axis=0), train_wccn(np.concatenate(residuals)))

    def compute_representation(self, background: WccnProjection, features: Array) -> Array:
        """Return `features`. They are projected in batches, which is faster."""
        return features

    def enroll_subject(self, background: WccnProjection, representations: Sequence[Array]) -> Array:
        """Return the unaugmented descriptor of each image, (n_images, n_features)."""
        return np.array([descriptors[0] for descriptors in representations])

    def build_gallery(self, background: WccnProjection, templates: Sequence[Array]) -> FaceGallery:
        """Project the descriptors of all templates."""
        labels = np.repeat(np.arange(len(templates)), [len(template) for template in templates])
        return FaceGallery(background.project_descriptors(np.concatenate(templates)), labels)

    def score_probes(
        self, background: WccnProjection, gallery: FaceGallery, probes: Sequence[Array]
    ) -> Floats:
        """Average the nearest-neighbor and class-mean cosines, each maximized over augmentations.

        The scores are finite, so they exclude no subject from fusion.
        """
        vectors = background.project_descriptors(np.concatenate(probes))
        cosines = np.array(
            [
                score_nearest_neighbor(gallery.vectors, gallery.labels, vectors),
                score_class_means(gallery.vectors, gallery.labels, vectors),
            ]
        )
        cosines = cosines.reshape(2, len(probes), -1, cosines.shape[-1])
        return np.asarray(cosines.max(axis=2).mean(axis=0))
