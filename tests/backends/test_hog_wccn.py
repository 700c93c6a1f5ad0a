import numpy as np
from scipy import ndimage

from mmcore.backends.hog_wccn import HogWccnBackend


def test_one_image_per_subject_tolerates_shifts_and_side_lighting():
    noise = np.array([np.random.default_rng(seed).normal(size=(120, 120)) for seed in range(12)])
    fields = ndimage.gaussian_filter(noise, (0, 3, 3))
    textures = [(field - field.min()) / np.ptp(field) for field in fields]
    backend, lighting = HogWccnBackend(), np.linspace(0.15, 1, 80)
    features = [backend.extract_features(texture[20:100, 20:100]) for texture in textures]
    background = backend.train_background(features, np.arange(12))
    templates = [backend.enroll_subject(background, [item]) for item in features]
    probes = [backend.extract_features(texture[27:107, 11:91] * lighting) for texture in textures]
    scores = backend.score_probes(background, backend.build_gallery(background, templates), probes)
    assert scores.argmax(axis=1).tolist() == list(range(12))
    assert np.all(np.abs(scores) <= 1)
