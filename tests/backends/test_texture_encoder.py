from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageOps

import mmcore
from mmcore.backends.texture_encoder import TextureEncoder
from mmcore.features.face.alignment import ImagePyramid
from mmcore.features.face.detection import Face, detect_faces
from mmcore.features.face.padding import find_padding
from mmcore.features.face.texture import PATCH_SIZE, GaborFilter
from mmcore.features.face.warping import FaceWarper, sample_patch
from mmcore.recognizer.shipped import load_shipped_background
from mmcore.scoring.wccn import apply_wccn, train_truncated_wccn


@pytest.fixture(scope="module")
def background():
    return load_shipped_background("robust", "face")


@pytest.fixture(scope="module")
def portrait():
    """NASA's public-domain photograph of Eileen Collins."""
    return Image.open(files("skimage") / "data" / "astronaut.png").crop((100, 0, 356, 256))


def detect_media(image):
    pixels = np.asarray(image.convert("RGB"))
    return pixels, detect_faces(pixels)[0]


def compute_cosine(background, *media):
    first, second = (background.represent_media(item).vectors[0] for item in media)
    return first @ second


@pytest.mark.parametrize("index", range(8))
def test_a_grating_excites_the_gabor_channel_of_its_orientation(index):
    y, x = np.indices((PATCH_SIZE, PATCH_SIZE))
    angle = np.pi * index / 8
    patch = np.cos(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / 6).astype(np.float32)
    assert GaborFilter(6.0).compute_maps(patch).values[:, 48, 48].argmax() == index


def test_a_mirror_image_has_the_same_vector(background, portrait):
    pixels, face = detect_media(portrait)
    landmarks = face.landmarks[[1, 0, 2, 4, 3]] * [-1, 1] + [portrait.width, 0]
    mirrored = np.asarray(ImageOps.mirror(portrait)), replace(face, landmarks=landmarks)
    assert compute_cosine(background, (pixels, face), mirrored) > 0.999


def test_exposure_does_not_change_the_vector(background, portrait):
    pixels, face = detect_media(portrait)
    assert compute_cosine(background, (pixels, face), (pixels // 2, face)) > 0.98


@pytest.mark.parametrize("fill", [0, 128, 255])
def test_padding_does_not_change_a_tight_crop(background, portrait, fill):
    crop = portrait.convert("L").crop((85, 75, 165, 165))
    for padded in ImageOps.expand(crop, 12, fill), crop.rotate(20, 2, True, fillcolor=fill):
        assert compute_cosine(background, detect_media(crop), detect_media(padded)) > 0.7


def test_padding_is_only_what_surrounds_a_convex_picture():
    levels = np.zeros((100, 100), np.uint8)
    assert find_padding(levels) is None
    levels[10:90, 30:70] = 200
    levels[40:50, 40:50] = 0
    expected = np.ones(levels.shape, bool)
    expected[11:89, 31:69] = False
    assert np.array_equal(find_padding(levels), expected)
    levels[70:90, 5:95] = 200  # A head and shoulders before a plain backdrop.
    assert find_padding(levels) is None


def test_warping_undoes_a_shift(portrait):
    pixels, face = detect_media(portrait)
    pyramid = ImagePyramid(pixels)
    warper = FaceWarper().fit([sample_patch(pyramid, face.pose)])
    poses = face.pose, face.pose + np.array([0.06j * face.pose[1], 0])
    rigid = [sample_patch(pyramid, pose).levels[28:68, 28:68] for pose in poses]
    warped = [warper.warp_face(pyramid, pose)[0].levels[28:68, 28:68] for pose in poses]
    assert np.subtract(*warped).std() < 0.4 * np.subtract(*rigid).std()


def test_quality_measures_follow_size_and_cropping(background, portrait):
    def measure(image):
        return background.represent_media(detect_media(image)).quality

    size, sharpness, _, visibility, _ = measure(portrait)
    small = measure(portrait.reduce(3))
    assert small[0] < size
    assert small[1] < sharpness
    assert measure(portrait.crop((92, 80, 158, 160)))[3] < 0.9 < visibility


@pytest.mark.parametrize("box", [(0, 0, 64, 64), (500, 500, 564, 564), (3, 3, 3, 3)])
def test_a_blank_face_or_one_outside_the_image_has_no_features(background, box):
    pixels = np.full((64, 64, 3), 90, np.uint8)
    assert background.represent_media((pixels, Face(box, None, 1.0))) is None


def test_augmented_copies_differ_and_keep_the_identity(background, portrait):
    media, rng = detect_media(portrait), np.random.default_rng(0)
    copies = [background.backend.encoder.augment_media(media, rng) for _ in range(8)]
    cosines = [compute_cosine(background, media, copy) for copy in copies]
    assert 0.3 < min(cosines) <= max(cosines) < 0.95


def test_truncated_wccn_equalizes_the_leading_variances():
    residuals = np.random.default_rng(0).normal(size=(4000, 6)) * [9, 5, 2, 1, 1, 0.5]
    whitened = apply_wccn(residuals, train_truncated_wccn(residuals, 3, 0.0))
    assert_allclose(whitened.std(axis=0), [2, 2, 2, 1, 1, 0.5], rtol=0.05)


def test_training_attenuates_the_variation_within_a_subject(portrait):
    encoder, rng = TextureEncoder(wccn_rank=8), np.random.default_rng(0)
    media = detect_media(portrait)
    features = [encoder.extract_features(encoder.augment_media(media, rng)) for _ in range(16)]
    trained = encoder.train_parameters(features, np.zeros(16, np.intp))
    untrained = replace(trained, wccn_basis=trained.wccn_basis[:0])
    trained_variance, untrained_variance = (
        np.var([encoder.compute_vectors(parameters, item) for item in features], axis=0).sum()
        for parameters in (trained, untrained)
    )
    assert trained_variance < 0.85 * untrained_variance


def test_diversity_is_the_shortfall_of_the_mean_cosine(background, portrait):
    embedding = background.represent_media(detect_media(portrait))
    axes = np.eye(2, embedding.vectors.shape[1], dtype=np.float32)
    first, second = (replace(embedding, vectors=axis[None]) for axis in axes)
    groups = [first], [first, first], [first, second]
    gallery = background.build_gallery([background.enroll_subject(group) for group in groups])
    assert_allclose(gallery.measure_diversity(0.5), [0, 0, 0.25], atol=1e-6)


def test_parameters_that_do_not_fit_the_filters_are_refused(background, tmp_path):
    encoder = replace(background.backend.encoder, filters=(GaborFilter(5.0),), filter_weights=(1,))
    edited = replace(background, backend=replace(background.backend, encoder=encoder))
    mmcore.save(edited, tmp_path / "edited.npz")
    with pytest.raises(ValueError, match="mean has shape"):
        mmcore.load(tmp_path / "edited.npz")


def test_one_enrolled_subject_is_named_and_another_is_not(data):
    def list_samples(subject):
        return sorted((data / "faces/train" / subject).glob("*.pgm"))

    others = {
        f"s{n}": [mmcore.Sample(image=p) for p in list_samples(f"s{n}")] for n in range(2, 12)
    }
    enrolled = {"s1": [mmcore.Sample(image=path) for path in list_samples("s1")]}
    for others_or_none in others, None:
        door = mmcore.Recognizer().fit(enrolled, background=others_or_none)
        assert door.identify(image=data / "faces/test/s1/7.pgm").name == "s1"
        assert door.identify(image=data / "faces/test/s20/7.pgm").name is None
