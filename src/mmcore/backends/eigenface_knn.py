"""The eigenface k-NN back end: votes of the nearest training images in a PCA subspace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmcore._types import Floats, Indices
from mmcore.features.face.hog import is_blank, resize
from mmcore.neighbors import KNeighborsClassifier
from mmcore.pca import PCA

_N_NEIGHBORS = 10
_RETAINED_ENERGY = 0.95
_MAX_PIXELS = 256 * 256
# Added to the score of the predicted subject, so that it ranks first after a tied vote.
_TIE_BREAK = 1e-9


@dataclass(frozen=True, eq=False)
class EigenfaceSubspace:
    """The (height, width) to which every image is resized, and the PCA of those pixels."""

    image_shape: tuple[int, int]
    pca: PCA

    @property
    def eigenfaces(self) -> Floats:
        """The principal components as images, (n_components, height, width)."""
        return self.pca.components_.reshape(-1, *self.image_shape)


@dataclass(frozen=True)
class EigenfaceKnnBackend:
    """Features are gray images, and a representation is an image's pixels as one row."""

    def extract_features(self, image: Floats) -> Floats | None:
        """Return `image` reduced to at most 65,536 pixels, or None if it is blank."""
        scale = min(1.0, (_MAX_PIXELS / image.size) ** 0.5)
        height, width = (max(1, int(side * scale)) for side in image.shape)
        return None if is_blank(image) else resize(image, (height, width))

    def measure_quality(self, features: Floats) -> Floats:
        """Return no measures."""
        return np.empty(0)

    def train_background(self, features: Sequence[Floats], labels: Indices) -> EigenfaceSubspace:
        """Fit a PCA to the images, resized to their most common shape."""
        if len(features) < 2:
            raise ValueError("eigenfaces require at least two images")
        shape = Counter(image.shape for image in features).most_common(1)[0][0]
        pixels = np.array([resize(image, shape).ravel() for image in features])
        return EigenfaceSubspace(shape, PCA(energy=_RETAINED_ENERGY, squared=True).fit(pixels))

    def compute_representation(self, background: EigenfaceSubspace, features: Floats) -> Floats:
        """Return the resized image's pixels."""
        return resize(features, background.image_shape).ravel()

    def enroll_subject(
        self, background: EigenfaceSubspace, representations: Sequence[Floats]
    ) -> list[Floats]:
        """Return the subject's training rows."""
        return list(representations)

    def build_gallery(
        self, background: EigenfaceSubspace, templates: Sequence[list[Floats]]
    ) -> KNeighborsClassifier:
        """Index the projections of all templates."""
        pixels = np.array([row for template in templates for row in template])
        labels = [index for index, template in enumerate(templates) for _ in template]
        classifier = KNeighborsClassifier(min(_N_NEIGHBORS, len(pixels)))
        return classifier.fit(background.pca.transform(pixels), labels)

    def score_probes(
        self, background: EigenfaceSubspace, gallery: KNeighborsClassifier, probes: Sequence[Floats]
    ) -> Floats:
        """Return the log of each subject's fraction of the votes: minus infinity for none."""
        projections = background.pca.transform(np.array(probes))
        with np.errstate(divide="ignore"):
            scores: Floats = np.log(gallery.predict_proba(projections))
        scores[np.arange(len(scores)), gallery.predict(projections)] += _TIE_BREAK
        return scores
