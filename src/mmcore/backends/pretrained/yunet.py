"""Face detection with YuNet (Wu, Peng and Yu, 2023)."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from PIL import Image

from mmcore._types import Array, Floats
from mmcore.backends.pretrained.runtime import OnnxNetwork, load_network
from mmcore.backends.pretrained.store import MODELS, fetch_model
from mmcore.features.face.detection import CascadeFaceDetector, Face
from mmcore.features.face.five_point import warp_square

CANVAS_SIZE = 640  # The published file has a fixed input shape.
_STRIDES = (8, 16, 32)
_TILES_PER_SIDE = 3
_TILE_SIZE = CANVAS_SIZE // _TILES_PER_SIDE
_TILE_EXTENT = 1.8  # in sides of the face's box
_THUMBNAIL_SIZE, _MIN_CROP_SIDE = 128, 16


class Detection(NamedTuple):
    """A score, and the box's two corners and five landmarks as x + 1j * y, of shape (7,)."""

    score: float
    points: Array

    @property
    def center(self) -> complex:
        """The centre of the box."""
        return complex(self.points[:2].mean())

    @property
    def size(self) -> float:
        """The longer side of the box."""
        diagonal = self.points[1] - self.points[0]
        return float(max(diagonal.real, diagonal.imag))

    def transform_points(self, origin: complex, step: float) -> "Detection":
        """Return this detection with each point u moved to ``origin + step * u``."""
        return Detection(self.score, origin + step * self.points)


@dataclass(frozen=True)
class YuNetDetector:
    """Detects faces in the reduced image, and again at a standard size where they are doubtful.

    Attributes
    ----------
    min_score : float
        The least confidence of a face.
    min_candidate_score : float
        The least confidence in the first pass of a face that gets a second one.
    max_overlap : float
        Of two boxes with a greater intersection over union, only the more confident is kept.
    min_reliable_size, max_reliable_size : float
        In pixels of the network's input. Outside this range of box sizes, landmarks are coarse.
    """

    min_score: float = 0.8
    min_candidate_score: float = 0.4
    max_overlap: float = 0.3
    min_reliable_size: float = 64.0
    max_reliable_size: float = 320.0
    modality: ClassVar[str] = "face"

    def bind_encoder(self, encoder: object) -> Self:
        """Fetch the model when a model file is loaded, and not once for each file of a batch."""
        fetch_model(MODELS["yunet"])
        return self

    def __call__(self, image: Array, /) -> list[Face]:
        """Return the faces of a uint8 RGB image of shape (height, width, 3)."""
        network = load_network(fetch_model(MODELS["yunet"]))
        step = max(1.0, max(image.shape[:2]) / CANVAS_SIZE)
        detections = self._detect_at_scale(network, image, step)
        if not detections and min(image.shape[:2]) > step * self.max_reliable_size:
            detections = self._detect_at_scale(network, image, 3 * step)  # A close-up.
        return [_create_face(item, image) for item in detections] or _detect_tight_crop(image)

    def _detect_at_scale(self, network: OnnxNetwork, image: Array, step: float) -> list[Detection]:
        """Detect in `image` reduced by the factor `step`, and return points at its full size."""
        width, height = (max(1, round(side / step)) for side in image.shape[1::-1])
        canvas = np.zeros((CANVAS_SIZE, CANVAS_SIZE, 3), np.uint8)
        reduced = Image.fromarray(image).resize(
            (width, height), Image.Resampling.BILINEAR, reducing_gap=2
        )
        canvas[:height, :width] = np.asarray(reduced)
        accepted: list[Detection] = []
        doubtful: list[Detection] = []
        for detection in detect_on_canvas(
            network, canvas, self.min_candidate_score, self.max_overlap
        ):
            is_reliable = self.min_reliable_size <= detection.size <= self.max_reliable_size
            group = accepted if is_reliable and detection.score >= self.min_score else doubtful
            group.append(detection.transform_points(0, step))
        tile_count = _TILES_PER_SIDE**2
        for start in range(0, len(doubtful), tile_count):
            accepted += self._detect_in_tiles(network, image, doubtful[start : start + tile_count])
        confident = [detection for detection in accepted if detection.score >= self.min_score]
        return suppress_overlaps(confident, self.max_overlap)

    def _detect_in_tiles(
        self, network: OnnxNetwork, image: Array, candidates: list[Detection]
    ) -> list[Detection]:
        """Return the candidates that are detected again, each in its own tile of one canvas."""
        canvas = np.zeros((CANVAS_SIZE, CANVAS_SIZE, 3), np.uint8)
        tile_transforms = []
        for index, candidate in enumerate(candidates):
            top, left = (_TILE_SIZE * position for position in divmod(index, _TILES_PER_SIDE))
            step = _TILE_EXTENT * candidate.size / _TILE_SIZE
            origin = candidate.center - step * _TILE_SIZE * (0.5 + 0.5j)
            tile = warp_square(image, origin, step, _TILE_SIZE)
            canvas[top : top + _TILE_SIZE, left : left + _TILE_SIZE] = tile
            tile_transforms.append((origin - step * complex(left, top), step))
        detections = detect_on_canvas(network, canvas, self.min_candidate_score, self.max_overlap)
        confirmed = []
        for candidate, transform in zip(candidates, tile_transforms, strict=True):
            for detection in detections:
                refined = detection.transform_points(*transform)
                if abs(refined.center - candidate.center) < candidate.size / 4:
                    confirmed.append(Detection(max(refined.score, candidate.score), refined.points))
                    break
        return confirmed


def _detect_tight_crop(image: Array) -> list[Face]:
    """Return the face that fills `image`, if any. YuNet misses one whose outline is cut off."""
    thumbnail = Image.fromarray(image)
    thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    if min(thumbnail.size) < _MIN_CROP_SIDE:
        return []
    detector = CascadeFaceDetector()
    min_size = min(detector.crop_face_fractions) * np.sqrt(thumbnail.width * thumbnail.height)
    return [
        face.scale_coordinates(image.shape[1] / thumbnail.width)
        for face in detector(np.asarray(thumbnail))
        if abs(face.pose[1]) >= min_size
    ]


def detect_on_canvas(
    network: OnnxNetwork, canvas: Array, min_score: float, max_overlap: float
) -> list[Detection]:
    """Return the detections, most confident first, in uint8 RGB of shape (640, 640, 3)."""
    outputs = network.compute_outputs(canvas.transpose(2, 0, 1)[::-1])
    detections = []
    for stride in _STRIDES:
        classes, objects, boxes, landmarks = (
            outputs[f"{name}_{stride}"][0] for name in ("cls", "obj", "bbox", "kps")
        )
        scores = np.sqrt(classes.clip(0, 1) * objects.clip(0, 1))[:, 0]
        for index in np.flatnonzero(scores >= min_score):
            row, column = divmod(int(index), CANVAS_SIZE // stride)
            center, half_diagonal = (
                complex(*boxes[index, :2]),
                complex(*np.exp(boxes[index, 2:])) / 2,
            )
            corners = [center - half_diagonal, center + half_diagonal]
            offsets = np.concatenate([corners, landmarks[index].reshape(5, 2) @ [1, 1j]])
            # The network gives pixel indices, and a `Face` has distances from the corner.
            points = stride * (complex(column, row) + offsets) + (0.5 + 0.5j)
            detections.append(Detection(float(scores[index]), points))
    return suppress_overlaps(detections, max_overlap)


def suppress_overlaps(detections: list[Detection], max_overlap: float) -> list[Detection]:
    """Apply greedy non-maximum suppression, and return the most confident detection first."""
    ranked = sorted(detections, key=lambda detection: -detection.score)
    boxes = np.array([_split_coordinates(detection.points[:2]) for detection in ranked])
    indices, kept = np.arange(len(ranked)), []
    while len(indices):
        best, indices = indices[0], indices[1:]
        kept.append(ranked[best])
        starts, ends = boxes[indices, 0], boxes[indices, 1]
        sides = np.minimum(ends, boxes[best, 1]) - np.maximum(starts, boxes[best, 0])
        intersections = sides.clip(min=0).prod(axis=1)
        areas = (ends - starts).prod(axis=1) + (boxes[best, 1] - boxes[best, 0]).prod()
        indices = indices[intersections <= max_overlap * (areas - intersections)]
    return kept


def _split_coordinates(points: Array) -> Floats:
    return np.column_stack([points.real, points.imag])


def _create_face(detection: Detection, image: Array) -> Face:
    points = _split_coordinates(detection.points)
    left, top, right, bottom = points[:2].clip(0, image.shape[1::-1]).ravel().tolist()
    return Face((left, top, right, bottom), points[2:], detection.score)
