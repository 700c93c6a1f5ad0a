from importlib.resources import files

import numpy as np
import pytest
from face_corpora import list_files
from numpy.testing import assert_allclose
from PIL import Image, ImageFilter

from mmcore.features.face.alignment import ImagePyramid, compute_landmarks, estimate_pose
from mmcore.features.face.detection import Face, detect_faces, extract_faces
from mmcore.features.face.tracking import FaceTracker

# YuNet's eye positions in the portrait below, as an independent reference.
EYES = np.array([[100.9, 103.3], [147.5, 103.5]])


def open_sample(name):
    return Image.open(files("skimage") / "data" / name).convert("RGB")


@pytest.fixture(scope="module")
def portrait():
    """NASA's public-domain photograph of Eileen Collins."""
    return open_sample("astronaut.png").crop((100, 0, 356, 256))


def compose_scene(*placements):
    scene = open_sample("grass.png").resize((480, 270))
    for image, side, corner in placements:
        scene.paste(image.resize((side, side)), corner)
    return np.asarray(scene)


@pytest.mark.parametrize("degrees", [0, -20, 30])
def test_the_eyes_are_found_at_any_tilt(portrait, degrees):
    (face,) = detect_faces(np.asarray(portrait.rotate(degrees, Image.Resampling.BILINEAR)))
    expected = (EYES @ [1, 1j] - (128 + 128j)) * np.exp(-1j * np.radians(degrees)) + (128 + 128j)
    assert np.abs(face.landmarks[:2] @ [1, 1j] - expected).max() < 6
    assert np.all((face.box[:2] < face.landmarks) & (face.landmarks < face.box[2:]))


def test_a_crop_and_a_photograph_give_the_same_aligned_face(portrait):
    (expected,) = extract_faces(np.asarray(portrait))
    tight = np.asarray(portrait.crop((75, 60, 175, 180)).convert("L")) / 255
    for image in tight, compose_scene((portrait, 180, (250, 60))):
        (actual,) = extract_faces(image)
        centers = [aligned.crop[24:-24, 24:-24].ravel() for aligned in (actual, expected)]
        assert np.corrcoef(centers)[0, 1] > 0.9


def test_every_face_is_returned_largest_first(portrait):
    faces = detect_faces(compose_scene((portrait, 150, (0, 0)), (portrait, 256, (200, 10))))
    assert [face.box[0] > 200 for face in faces] == [True, False]


def test_a_large_rotated_file_gives_upright_full_size_coordinates(portrait, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    portrait.resize((2304, 2304)).rotate(90).save(tmp_path / "a.jpg", exif=exif)
    (face,) = detect_faces(tmp_path / "a.jpg")
    assert_allclose(face.landmarks[:2] / 9, EYES, atol=6)


@pytest.mark.parametrize("size", [(92, 112), (320, 240)])
@pytest.mark.parametrize("name", ["grass.png", "moon.png", "motorcycle_left.png", "page.png"])
def test_textures_and_scenes_have_no_face(name, size):
    assert detect_faces(np.asarray(open_sample(name).resize(size))) == []


@pytest.mark.parametrize("shape", [(1, 1), (2, 900), (900, 2), (20, 20), (100, 100, 3)])
def test_blank_and_random_images_have_no_face(shape):
    for image in np.zeros(shape), np.ones(shape), np.random.default_rng(0).random(shape):
        assert detect_faces(image) == []


@pytest.mark.parametrize("corpus", ["faces", "paired", "course"])
def test_tight_crops_have_one_face(data, corpus):
    paths = [path for path, _ in list_files(data, corpus, parity=1)]
    assert [len(detect_faces(path)) for path in paths[:: len(paths) // 8][:8]] == [1] * 8


def test_another_detector_may_give_only_a_box():
    image = np.zeros((200, 300), np.uint8)
    image[50:100, 100:200] = 255
    (aligned,) = extract_faces(image, detector=lambda _: [Face((100, 50, 200, 150), None, 1.0)])
    assert aligned.crop[20:50, 25:-25].min() == pytest.approx(1)
    assert aligned.crop[56:80, 25:-25].max() == pytest.approx(0, abs=1e-6)


def test_landmarks_give_their_pose_back():
    pose = np.array([40 + 70j, 30 * np.exp(0.4j)])
    assert_allclose(estimate_pose(compute_landmarks(pose)), pose)


@pytest.mark.parametrize("side", [8, 32, 128])
def test_patches_are_sampled_at_pixel_centers_on_every_level(side):
    pyramid = ImagePyramid(np.tile(np.arange(0, 256, dtype=np.uint8), (256, 1)))
    (patch,) = pyramid.sample_patches(np.array([[128 + 128j, side]]), 1, 8)
    assert_allclose(255 * patch[3], 127.5 + (np.arange(8) - 3.5) * side / 8, atol=2.1)


def test_the_tracker_keeps_sharp_views_of_the_recurring_face(portrait):
    blurred = portrait.filter(ImageFilter.GaussianBlur(2.5))
    frames = [
        compose_scene((blurred, 200, (0, 20))),
        compose_scene((portrait, 200, (10, 20)), (portrait, 256, (224, 0))),
        compose_scene(),
        compose_scene((portrait, 200, (20, 30))),
    ]
    views = FaceTracker(max_face_count=2).track_dominant_face(frames)
    assert sorted(view.frame_index for view in views) == [1, 3]
    assert all(view.face.box[2] < 224 for view in views)
    assert FaceTracker().track_dominant_face(frames[2:3]) == []
