"""dlib's face ResNet as a `face_encoder`. It needs dlib and face_recognition_models."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest


class DlibEncoder:
    """Aligns by dlib's own five landmarks. Embeddings are kept in `cache`, if one is given."""

    def __init__(self, cache=None):
        self._dlib, self._cache = pytest.importorskip("dlib"), cache
        # The package is located but not imported, because it imports the removed pkg_resources.
        if (package := find_spec("face_recognition_models")) is None:
            pytest.skip("face_recognition_models is not installed")
        directory = Path(package.origin).with_name("models")
        self._predict_landmarks = self._dlib.shape_predictor(
            str(directory / "shape_predictor_5_face_landmarks.dat")
        )
        self._network = self._dlib.face_recognition_model_v1(
            str(directory / "dlib_face_recognition_resnet_model_v1.dat")
        )
        self._detect_boxes = self._dlib.get_frontal_face_detector()

    def __call__(self, image, face):
        box = self._dlib.rectangle(*map(round, face.box))
        chip = self._dlib.get_face_chip(image, self._predict_landmarks(image, box))
        if self._cache is None:
            return self._network.compute_face_descriptor(chip)
        return self._cache.get_embedding("dlib", chip, self._network.compute_face_descriptor)

    def detect_and_encode(self, image):
        """Make the dlib calls of face_recognition's ``face_encodings(image)`` at its defaults."""
        shapes = [self._predict_landmarks(image, box) for box in self._detect_boxes(image, 1)]
        return [np.array(self._network.compute_face_descriptor(image, s, 1)) for s in shapes]
