import numpy as np
import pytest
from scipy import ndimage

from mmcore.features.face.hog import HogDescriptor, is_blank, resize

DESCRIPTOR = HogDescriptor()


def generate_texture(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(120, 120)), 3)
    return (field - field.min()) / np.ptp(field)


@pytest.mark.parametrize("transform", [np.fliplr, lambda image: image / 20])
def test_descriptor_is_invariant_to_mirroring_and_exposure(transform):
    face = generate_texture(0)[20:100, 20:100]
    expected = DESCRIPTOR.compute_augmented_descriptors(face)[:3]
    np.testing.assert_allclose(
        DESCRIPTOR.compute_augmented_descriptors(transform(face))[:3], expected, atol=1e-4
    )


def test_ramp_falls_in_the_bin_of_its_orientation():
    ramp = np.linspace(0.2, 1, 64)[:, None] * np.ones(64)
    energy = np.sum(DESCRIPTOR.compute_augmented_descriptors(ramp)[0].reshape(8, -1) ** 2, axis=1)
    np.testing.assert_allclose(energy, np.eye(8)[2], atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 2), (3, 500), (64, 64), (900, 700)])
def test_any_image_shape_gives_unit_vectors(shape):
    descriptors = DESCRIPTOR.compute_augmented_descriptors(np.random.default_rng(0).random(shape))
    assert descriptors.shape == (27, 400)
    np.testing.assert_allclose(np.linalg.norm(descriptors, axis=1), 1, rtol=1e-5)


def test_downsampling_does_not_alias():
    stripes = np.tile([0.0, 1.0], (90, 60))
    np.testing.assert_allclose(resize(stripes, (9, 12)), np.full((9, 12), 0.5), atol=0.02)


def test_only_a_uniform_image_is_blank():
    assert is_blank(np.zeros((4, 4)))
    assert is_blank(np.full((4, 4), 0.7))
    assert not is_blank(generate_texture(0) / 1000)
