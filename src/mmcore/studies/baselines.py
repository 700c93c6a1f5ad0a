"""The baselines of an evaluation: nearest neighbors on pixels and on cepstra."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from mmcore._parallel import map_in_threads
from mmcore._types import Array, Floats
from mmcore.datasets.records import AudioFile, MediaRecord
from mmcore.datasets.sampling import select_spaced_indices
from mmcore.datasets.segments import read_recording
from mmcore.features.cepstra import cepstra
from mmcore.features.face.detection import extract_faces, load_rgb_image
from mmcore.features.face.hog import resize
from mmcore.features.signals import resample
from mmcore.media.formats import get_media_kind
from mmcore.media.image import read_image
from mmcore.media.video import read_video_frames
from mmcore.neighbors import knn
from mmcore.pca import PCA

# From a file to its features, or to None if it has none.
FeatureReader: TypeAlias = Callable[[Any], Array | None]

_N_FRAMES = 32
_MAX_IMAGE_SIDE = 128
_VIDEO_FRAME_COUNT = 3
_CROP_SAMPLE_COUNT = 8
# An image is a crop if a face's box covers at least this fraction of its area.
_MIN_CROP_AREA_FRACTION = 0.3
_MAX_EIGENFACE_IMAGES = 200


def create_pixel_reader(reference_path: Path) -> FeatureReader:
    """Return a reader that resizes images to the shape of the reference image, capped in size."""
    height, width = read_image(reference_path).shape
    scale = min(1, _MAX_IMAGE_SIDE / max(height, width))
    shape = max(1, round(height * scale)), max(1, round(width * scale))
    return cache(lambda path: resize(read_image(path), shape).astype(np.float32))


def create_face_reader() -> FeatureReader:
    """Return a reader of the aligned crop of the largest face of an image or a video."""

    @cache
    def read_face(path: Path) -> Array | None:
        images: list[Any] = [path]
        if get_media_kind(path) == "video":
            images = [f.pixels for f in read_video_frames(path, max_frame_count=_VIDEO_FRAME_COUNT)]
        crops = (face.crop.astype(np.float32) for image in images for face in extract_faces(image))
        return next(crops, None)

    return read_face


def are_face_crops(paths: Sequence[Path]) -> bool:
    """Return whether `paths` has no video, and a sample of it has no face that is small."""
    if any(get_media_kind(path) == "video" for path in paths):
        return False
    for index in select_spaced_indices(len(paths), _CROP_SAMPLE_COUNT):
        pixels = load_rgb_image(paths[index]).pixels
        if faces := extract_faces(pixels):
            left, top, right, bottom = faces[0].face.box
            if (right - left) * (bottom - top) < _MIN_CROP_AREA_FRACTION * pixels[..., 0].size:
                return False
    return True


def create_cepstra_reader(reference_source: AudioFile) -> FeatureReader:
    """Return a reader of cepstra at the reference's sample rate, interpolated to a fixed length."""
    sample_rate = read_recording(reference_source)[1]

    @cache
    def read_cepstra(source: AudioFile) -> Array:
        frames = cepstra(resample(*read_recording(source), sample_rate))
        times = np.linspace(0, len(frames) - 1, _N_FRAMES)
        columns = [np.interp(times, np.arange(len(frames)), column) for column in frames.T]
        return np.array(columns, np.float32)

    return read_cepstra


def predict_nearest_subjects(
    train_records: Sequence[MediaRecord[Any]], queries: Sequence[Any], read_features: FeatureReader
) -> list[str | None]:
    """Return the subject of the training file nearest to each query, or None without features."""
    train, train_indices = _stack_features([r.source for r in train_records], read_features)
    unique_queries = list(dict.fromkeys(queries))
    features, query_indices = _stack_features(unique_queries, read_features)
    predictions = {}
    if train_indices and query_indices:
        nearest = knn(train.reshape(len(train), -1), features.reshape(len(features), -1), 1)[1]
        for query_index, (row,) in zip(query_indices, nearest, strict=True):
            predictions[unique_queries[query_index]] = train_records[train_indices[row]].subject
    return [predictions.get(query) for query in queries]


def compute_eigenfaces(paths: Sequence[Path], read_pixels: FeatureReader) -> Floats | None:
    """Return the principal components of a subsample of images, (n_components, height, width)."""
    images, _ = _stack_features(paths[:: 1 + len(paths) // _MAX_EIGENFACE_IMAGES], read_pixels)
    if len(images) < 2:
        return None
    components = PCA().fit(images.reshape(len(images), -1)).components_
    return components.reshape(-1, *images.shape[1:])


def _stack_features(
    sources: Sequence[Any], read_features: FeatureReader
) -> tuple[Array, list[int]]:
    """Return the features of the sources that have any, and those sources' indices."""
    features = dict(enumerate(map_in_threads(read_features, sources)))
    indices = [index for index, values in features.items() if values is not None]
    return np.array([features[index] for index in indices]), indices
