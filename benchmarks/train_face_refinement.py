"""Train the built-in pose regressor and face verifier.

    python benchmarks/train_face_refinement.py DATA src/mmcore/features/face/refinement.npz

No landmark labels are used. The cascade's boxes are the first poses, and congealing improves
them: a regressor trained on half of the subjects realigns the other half, several times over.
DATA is the directory of the corpora, and only their training subjects are read.
"""

import string
import sys
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import av
import numpy as np
from face_corpora import list_files
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPClassifier

from mmcore.features.face.alignment import ImagePyramid
from mmcore.features.face.proposals import propose_crop_poses, propose_poses
from mmcore.features.face.refinement import (
    CELL_COUNT,
    DIRECTION_COUNT,
    FaceVerifier,
    PoseRegressor,
    compute_pose_features,
    update_poses,
)

# The standard deviations of x, y, log scale and tilt that the coarsest stage corrects.
PERTURBATION_STD = np.array([0.11, 0.11, 0.17, 0.22])
# Each stage's patch extent, fraction of PERTURBATION_STD and number of repetitions.
STAGES = [(1.3, 1.0, 2), (1.15, 0.5, 1), (1.0, 0.25, 2)]
VERIFIER_EXTENT = 1.1
# Public-domain and CC0 photographs in scikit-image's wheel. Its others are left for tests.
NON_FACE_FILES = [
    *("brick.png", "gravel.png", "coffee.png", "rocket.jpg"),
    *("coins.png", "text.png", "hubble_deep_field.jpg", "cell.png"),
]
CANVAS_SIZE, BOX_SIZE = 144, 64


def load_faces(data):
    """Return the training images' pyramids, and each one's subject."""
    pyramids, subjects = [], []
    for corpus in "portraits", "videos", "faces", "paired":
        for path, subject in list_files(data, corpus, parity=0):
            if corpus == "videos":
                with av.open(path) as container:
                    image = next(container.decode(video=0)).to_image()
            else:
                image = Image.open(path)
            pyramids.append(ImagePyramid(np.asarray(image.convert("L"))))
            subjects.append(f"{corpus}/{subject}")
    return pyramids, np.array(subjects)


def generate_text(rng, size=384):
    image = Image.new("L", (size, size), int(rng.integers(150, 256)))
    top = 0
    while top < size:
        font_size = int(rng.integers(14, 70))
        line = "".join(rng.choice(list(string.ascii_letters + "      "), 60))
        ImageDraw.Draw(image).text((0, top), line, fill=40, font_size=font_size)
        top += font_size
    return np.asarray(image)


def generate_dead_leaves(rng, size=384):
    """Draw overlapping shapes whose sizes follow the power law of natural scenes."""
    image = Image.new("L", (size, size), 128)
    draw = ImageDraw.Draw(image)
    for _ in range(1200):
        center, radii = rng.uniform(0, size, 2), 4 / rng.uniform(0.03, 1) * rng.uniform(0.3, 2, 2)
        shape = draw.ellipse if rng.random() < 0.6 else draw.rectangle
        shape([*(center - radii), *(center + radii)], fill=int(rng.integers(256)))
    return np.asarray(image)


def generate_clouds(rng, size=384):
    layers = [std * gaussian_filter(rng.normal(size=(size, size)), std) for std in (2, 4, 8, 16)]
    return np.clip(128 + 70 * np.sum(layers, axis=0), 0, 255).astype(np.uint8)


def load_non_faces(rng):
    images = [Image.open(files("skimage") / "data" / name).convert("L") for name in NON_FACE_FILES]
    images += [generate_dead_leaves(rng) for _ in range(4)]
    images += [generate_clouds(rng) for _ in range(2)]
    images += [generate_text(rng) for _ in range(2)]
    return [ImagePyramid(np.asarray(image)) for image in images]


def draw_random_poses(pyramid, count, rng):
    centers = rng.uniform(0.1, 0.9, (count, 2)) @ [pyramid.width, 1j * pyramid.height]
    sides = min(pyramid.width, pyramid.height) * np.exp(rng.uniform(-2.6, -0.5, count))
    return np.column_stack([centers, sides * np.exp(1j * rng.normal(0, 0.5, count))])


def augment_image(pyramid, pose, non_faces, rng):
    """Return a pyramid and pose with other surroundings, light, sharpness, noise and cropping."""
    extent = CANVAS_SIZE / BOX_SIZE
    tilt = np.exp(1j * rng.normal(0, 0.1))
    canvas = pyramid.sample_patches((pose * [1, 1 / tilt])[None], extent, CANVAS_SIZE)[0]
    y, x = (np.indices(canvas.shape) + 0.5 - CANVAS_SIZE / 2) / BOX_SIZE
    if rng.random() < 0.5:
        source = non_faces[rng.integers(len(non_faces))]
        clutter = source.sample_patches(draw_random_poses(source, 1, rng), extent, CANVAS_SIZE)[0]
        radius = np.hypot(x / rng.uniform(0.36, 0.55), y / rng.uniform(0.46, 0.75))
        if rng.random() < 0.35:  # A hat or a fringe.
            radius = np.maximum(radius, -y / rng.uniform(0.19, 0.35))
        canvas = canvas + np.clip((radius - 1) * 12, 0, 1) * (clutter - canvas)
    light = np.exp(rng.normal(0, 0.5) * np.tanh(3 * x) / 2 + rng.normal(0, 0.3) * y)
    canvas = canvas.clip(0) ** np.exp(rng.normal(0, 0.3)) * light * rng.uniform(0.4, 1.1)
    canvas = gaussian_filter(canvas, rng.exponential(0.5))
    is_cropped = rng.random() < 0.45
    is_noisy = rng.random() < (0.5 if is_cropped else 0.2)
    noise_ratio = rng.uniform(0.1, 0.9) if is_noisy else 0.02
    canvas += rng.normal(0, noise_ratio * canvas[40:-40, 40:-40].std(), canvas.shape)
    margins = np.full(4, CANVAS_SIZE // 2)
    if is_cropped:
        radii = rng.uniform(0.28, 0.52) + rng.uniform(-0.08, 0.08, 4)
        if rng.random() < 0.45:  # The edge cuts an eye. Mirrored features cover the other side.
            radii[:2] = rng.uniform([0.09, 0.18], [0.25, 0.45])
        margins = (BOX_SIZE * radii).astype(int)
    left, top, right, bottom = margins
    middle = CANVAS_SIZE // 2
    canvas = canvas[middle - top : middle + bottom, middle - left : middle + right]
    pixels = (255 * canvas.clip(0, 1)).astype(np.uint8)
    return ImagePyramid(pixels), np.array([complex(left, top), BOX_SIZE * tilt])


def mirror_features(features):
    reflected = (DIRECTION_COUNT // 2 - np.arange(DIRECTION_COUNT)) % DIRECTION_COUNT
    grids = features.reshape(-1, DIRECTION_COUNT, CELL_COUNT, CELL_COUNT)
    return grids[:, reflected, :, ::-1].reshape(features.shape)


def compute_updates(poses, targets):
    shifts = (targets[..., 0] - poses[:, 0]) / poses[:, 1]
    log_ratios = np.log(targets[..., 1] / poses[:, 1])
    return np.column_stack([shifts.real, shifts.imag, log_ratios.real, log_ratios.imag])


def perturb_pose(pose, fraction, count, rng):
    updates = rng.normal(0, fraction * PERTURBATION_STD, (count, 4))
    return update_poses(np.tile(pose, (count, 1)), updates)


def train_regressor(examples, stages, draw_count, penalty, rng):
    """Fit each stage to undo random perturbations of the (pyramid, pose) examples."""
    fitted = []
    for extent, fraction, repetition_count in stages:
        features, updates = [], []
        for pyramid, pose in examples:
            perturbed = perturb_pose(pose, fraction, draw_count, rng)
            features.append(compute_pose_features(pyramid, perturbed, extent))
            updates.append(compute_updates(perturbed, pose))
        features, updates = np.vstack(features), np.vstack(updates)
        ridge = Ridge(2 * penalty * len(features)).fit(
            np.vstack([features, mirror_features(features)]),
            np.vstack([updates, updates * [-1, 1, 1, -1]]),
        )
        fitted += [(extent, ridge.coef_.T, ridge.intercept_)] * repetition_count
    return PoseRegressor(*(np.array(column, np.float32) for column in zip(*fitted, strict=True)))


def congeal_poses(pyramids, initial_poses, folds, rng):
    poses = initial_poses.copy()
    for extent, fraction in (1.2, 0.7), (1.1, 0.6), (1.0, 0.5), (1.0, 0.4), (1.0, 0.35):
        for fold in 0, 1:
            examples = [(pyramids[index], poses[index]) for index in np.flatnonzero(folds != fold)]
            regressor = train_regressor(examples, [(extent, fraction, 2)], 8, 0.05, rng)
            for index in np.flatnonzero(folds == fold):
                poses[index] = regressor.refine_poses(pyramids[index], poses[index, None])[0]
        # Keep the mean face where the cascade's boxes put it.
        drift = np.median(compute_updates(poses, initial_poses), axis=0) * [0, 1, 1, 0]
        poses = update_poses(poses, np.tile(drift, (len(poses), 1)))
    return poses


def train_verifier(examples, faces, non_faces, regressor, rng):
    """Separate aligned faces from where the regressor converges in the absence of a face."""
    positives, negatives = [], []

    def add_features(collection, pyramid, poses):
        collection.append(compute_pose_features(pyramid, poses, VERIFIER_EXTENT))

    for pyramid, pose in examples:
        # Faces are refined too, so that having been refined is no evidence of a non-face.
        poses = perturb_pose(pose, 0.2, 2, rng)
        poses[:1] = regressor.refine_poses(pyramid, poses[:1])
        add_features(positives, pyramid, poses[np.abs(compute_updates(poses, pose)).max(1) < 0.2])
    for pyramid, pose in faces:
        poses = regressor.refine_poses(pyramid, draw_random_poses(pyramid, 4, rng))
        poses = np.vstack([poses, perturb_pose(pose, 2.5, 3, rng)])
        errors = np.abs(compute_updates(poses, pose)) / [0.25, 0.25, 0.45, 0.6]
        add_features(negatives, pyramid, poses[errors.max(axis=1) > 1])
    for pyramid in non_faces:
        poses = np.vstack([propose_poses(pyramid, 30, tilt) for tilt in (0, 90, 180, 270)])
        poses = regressor.refine_poses(
            pyramid, np.vstack([poses, draw_random_poses(pyramid, 200, rng)])
        )
        add_features(negatives, pyramid, poses)
        # Non-faces get the same augmentation, so that it is no evidence of a face.
        for pose in poses[:160]:
            augmented, start = augment_image(pyramid, pose, non_faces, rng)
            add_features(negatives, augmented, regressor.refine_poses(augmented, start[None]))
        # Small images that are proposed as crops.
        crops = pyramid.sample_patches(draw_random_poses(pyramid, 110, rng), 1, BOX_SIZE)
        for crop in map(ImagePyramid, (255 * crops).astype(np.uint8)):
            poses = regressor.refine_poses(crop, propose_crop_poses(crop, (0.8, 1.25, 1.6)))
            add_features(negatives, crop, poses)
    positives, negatives = np.vstack(positives), np.vstack(negatives)
    features = np.vstack([positives, negatives])
    features = np.vstack([features, mirror_features(features)])
    labels = np.tile(np.repeat([1, 0], [len(positives), len(negatives)]), 2)
    mean = features.mean(axis=0)
    network = MLPClassifier((64,), alpha=0.03, max_iter=40, tol=1e-3, random_state=0)
    network.fit(features - mean, labels)
    (hidden, output), (hidden_biases, output_bias) = network.coefs_, network.intercepts_
    return FaceVerifier(
        np.array(VERIFIER_EXTENT),
        hidden,
        hidden_biases - mean @ hidden,
        output[:, 0],
        output_bias[0],
    )


def relabel_faces(pyramids, candidates, regressor, verifier):
    """Return the most confident refined pose of each image, where there is a confident one."""
    faces = []
    for pyramid, proposed in zip(pyramids, candidates, strict=True):
        poses = np.vstack([proposed, propose_crop_poses(pyramid, (0.7, 0.95))])
        poses = regressor.refine_poses(pyramid, poses)
        scores = verifier.score_poses(pyramid, poses)
        if scores.max() > 0.5:
            faces.append((pyramid, poses[scores.argmax()]))
    return faces


def train_models(faces, augmentation_count, non_face_fraction, rng):
    non_faces = load_non_faces(rng)
    examples = [augment_image(*face, non_faces, rng) for face in faces * augmentation_count]
    regressor = train_regressor(examples, STAGES, 4, 0.005, rng)
    non_faces = non_faces[:: round(1 / non_face_fraction)]
    return regressor, train_verifier(examples, faces, non_faces, regressor, rng)


def main(data_directory, output_path):
    rng = np.random.default_rng(0)
    pyramids, subjects = load_faces(Path(data_directory))
    candidates = [propose_poses(pyramid, pyramid.width / 4, 0) for pyramid in pyramids]
    indices = [index for index, poses in enumerate(candidates) if len(poses)]
    detected = [pyramids[index] for index in indices]
    poses = np.array([max(candidates[index], key=lambda pose: abs(pose[1])) for index in indices])
    folds = np.unique(subjects[indices], return_inverse=True)[1] % 2
    faces = list(zip(detected, congeal_poses(detected, poses, folds, rng), strict=True))
    # The first models only correct the cascade's misses and false detections.
    faces = relabel_faces(pyramids, candidates, *train_models(faces, 2, 0.25, rng))
    regressor, verifier = train_models(faces, 8, 1.0, rng)
    np.savez_compressed(output_path, **asdict(regressor), **asdict(verifier))


if __name__ == "__main__":
    main(*sys.argv[1:])
