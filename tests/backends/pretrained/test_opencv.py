"""Five-point alignment and YuNet's decoding, against OpenCV."""

import numpy as np
import pytest
from onnx_models import write_face_network, write_random_detector
from scipy.ndimage import gaussian_filter

from mmcore.backends.pretrained.networks import FaceNetwork
from mmcore.backends.pretrained.runtime import load_network
from mmcore.backends.pretrained.yunet import detect_on_canvas
from mmcore.features.face.detection import Face
from mmcore.features.face.five_point import TEMPLATE, align_face

cv2 = pytest.importorskip("cv2")


def generate_image(smoothness):
    noise = np.random.default_rng(0).normal(size=(640, 640, 3))
    field = gaussian_filter(noise, (smoothness, smoothness, 0))
    return (128 + 40 * field / field.std()).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("origin", "side"),
    [(100 + 80j, 150 + 40j), (300 + 300j, 50 - 20j), (40 + 60j, 500), (-30, 120)],
)
def test_crop_and_embedding_equal_opencv(origin, side, tmp_path):
    image, path = generate_image(12), write_face_network(tmp_path / "face.onnx")
    points = origin + side * (TEMPLATE + 0.02 * np.random.default_rng(0).normal(size=5))
    landmarks = np.column_stack([points.real, points.imag])
    recognizer = cv2.FaceRecognizerSF.create(str(path), "")
    row = np.concatenate([np.zeros(4), landmarks.ravel() - 0.5, [1]]).astype(np.float32)
    expected_crop = recognizer.alignCrop(image[:, :, ::-1].copy(), row[None])
    difference = np.abs(align_face(image, landmarks) - expected_crop[:, :, ::-1].astype(int))
    assert np.quantile(difference, 0.97) <= 2
    embedding = FaceNetwork(load_network(path))(image, Face((0, 0, 1, 1), landmarks, 1.0))
    np.testing.assert_allclose(embedding.ravel(), recognizer.feature(expected_crop).ravel(), atol=2)


def test_a_face_outside_the_image_gives_a_black_crop():
    landmarks = 100 * np.column_stack([TEMPLATE.real, TEMPLATE.imag])
    for offset in -1000, 1000:
        assert not align_face(np.full((50, 50, 3), 255, np.uint8), landmarks + offset).any()


def test_detections_equal_opencv(tmp_path):
    image, path = generate_image(12), write_random_detector(tmp_path / "detector.onnx")
    # No overlap is suppressed here, because OpenCV truncates boxes to integers for that.
    detector = cv2.FaceDetectorYN.create(str(path), "", (640, 640), 0.9, 1.0)
    expected = detector.detect(image[:, :, ::-1].copy())[1]
    rows = []
    for score, points in detect_on_canvas(load_network(path), image, 0.9, 1.0):
        indices = points - (0.5 + 0.5j)
        indices[1] -= indices[0]
        rows.append([*np.column_stack([indices.real, indices.imag]).ravel(), score])
    assert len(rows) == len(expected) > 20
    distances = np.abs(np.array(rows)[:, None] - expected).max(axis=2)
    assert distances.min(axis=0).max() < 1e-2
