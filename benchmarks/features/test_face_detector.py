"""Missed faces of subjects that nothing was trained on, and false detections."""

import numpy as np
import pytest
from face_corpora import cut_non_faces, list_files, load_scenes

from mmcore.features.face.detection import detect_faces


def is_central(face):
    return abs(face.pose[0] - (125 + 125j)) < 35


@pytest.mark.parametrize("corpus", ["wild", "paired", "faces", "course"])
def test_missed_faces(data, record_measurement, corpus):
    files = list_files(data, corpus, None if corpus == "course" else 1)
    is_detected = [
        any(corpus != "wild" or is_central(face) for face in detect_faces(path))
        for path, _ in files
    ]
    record_measurement(f"{corpus}, subject's face detected", 100 * np.mean(is_detected), "%")
    assert np.mean(is_detected) > 0.8


def test_images_without_a_face(record_measurement):
    images = cut_non_faces(load_scenes(), 120, np.random.default_rng(1))
    count = sum(bool(detect_faces(image)) for image in images)
    record_measurement("of 120 textures and scenes, those with a detection", count, at_most=0)
    assert count < 12
