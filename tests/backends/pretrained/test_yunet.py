"""YuNet's passes, on a stand-in that detects lit squares."""

from dataclasses import replace

import numpy as np
import pytest
from onnx_models import write_square_detector

from mmcore.backends.pretrained.store import MODELS
from mmcore.backends.pretrained.yunet import Detection, YuNetDetector, suppress_overlaps


@pytest.fixture(autouse=True)
def square_detector(tmp_path, monkeypatch):
    monkeypatch.setenv("MMCORE_MODELS", str(tmp_path))
    monkeypatch.setitem(MODELS, "yunet", replace(MODELS["yunet"], sha256=None))
    write_square_detector(tmp_path / MODELS["yunet"].filename)


@pytest.mark.parametrize(("side", "scale"), [(320, 1), (1280, 2), (640, 3)])
def test_boxes_are_in_the_pixels_of_a_small_image_a_large_one_and_a_close_up(side, scale):
    image = np.zeros((side, side, 3), np.uint8)
    image[32 * scale : 128 * scale, 64 * scale : 160 * scale] = 200
    if scale == 3:  # Stripes hide the square from the first pass, and blur in the second.
        image[::2] = 0
    (face,) = YuNetDetector()(image)
    np.testing.assert_allclose(face.box, scale * np.array([64, 32, 160, 128]), atol=scale)


def test_a_doubtful_face_is_detected_again_in_its_tile():
    image = np.zeros((320, 320, 3), np.uint8)
    image[64:160, 128:224] = 200
    (face,) = YuNetDetector(min_reliable_size=100)(image)
    left, top, right, bottom = face.box
    assert right - left == pytest.approx(96 * 96 * 1.8 / 213)
    np.testing.assert_allclose([(left + right) / 2, (top + bottom) / 2], [176, 112], atol=8)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (700, 2)])
def test_a_degenerate_image_has_no_face(shape):
    assert YuNetDetector()(np.zeros((*shape, 3), np.uint8)) == []


def test_the_less_confident_of_overlapping_boxes_is_dropped():
    detections = [
        Detection(score, left + np.array([0, 10 + 10j]))
        for score, left in [(0.7, 5), (0.9, 0), (0.6, 6), (0.5, 30)]
    ]
    # The intersections over unions with the best box are 1/3, 1, 1/4 and 0.
    assert [item.score for item in suppress_overlaps(detections, 0.3)] == [0.9, 0.6, 0.5]
