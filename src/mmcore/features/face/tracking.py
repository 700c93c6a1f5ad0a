"""Following the dominant face through a video's frames, and choosing its best views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmcore._lazy_import import import_on_call
from mmcore._types import Array, Floats
from mmcore.features.face.alignment import FaceAligner
from mmcore.features.face.detection import Face, FaceDetector, extract_faces
from mmcore.features.face.hog import normalize_length, resize
from mmcore.features.face.refinement import PATCH_SIZE, compute_patch_features

linear_sum_assignment = import_on_call("scipy.optimize", "linear_sum_assignment")


class TrackedFace(NamedTuple):
    """A face in one frame, and its aligned grey crop."""

    frame_index: int
    face: Face
    crop: Floats


@dataclass(frozen=True)
class FaceTracker:
    """Links detections into tracks by appearance and position.

    Attributes
    ----------
    max_face_count : int
        The most views to return.
    min_similarity : float
        The least correlation between the gradient histograms of a track and of a face that joins
        it. Frames may be seconds apart and on both sides of a cut, so position alone won't do.
    motion_cost : float
        Taken from the correlation for each box side that a face has moved, up to two.
    """

    max_face_count: int = 4
    min_similarity: float = 0.6
    motion_cost: float = 0.03

    def track_dominant_face(
        self,
        frames: Sequence[Array],
        *,
        detector: FaceDetector | None = None,
        aligner: FaceAligner | None = None,
    ) -> list[TrackedFace]:
        """Return the best views of the face that has the greatest size summed over the frames.

        Parameters
        ----------
        frames : sequence of uint8 ndarray of shape (height, width, 3)
            In order of time.
        detector, aligner
            As in `extract_faces`.

        Returns
        -------
        list of TrackedFace
            The sharpest and most confident first. It is empty if no frame shows a face.
        """
        tracks: list[list[TrackedFace]] = []
        for index, frame in enumerate(frames):
            faces = extract_faces(frame, detector=detector, aligner=aligner)
            self._extend_tracks(tracks, [TrackedFace(index, *face) for face in faces])
        dominant = max(
            tracks, key=lambda track: sum(abs(view.face.pose[1]) for view in track), default=[]
        )
        return sorted(dominant, key=_estimate_quality, reverse=True)[: self.max_face_count]

    def _extend_tracks(self, tracks: list[list[TrackedFace]], views: list[TrackedFace]) -> None:
        unmatched = dict(enumerate(views))
        if tracks and views:
            appearances = _compute_appearances(views)
            similarities = np.array(
                [(_compute_appearances(track) @ appearances.T).max(axis=0) for track in tracks]
            )
            previous = np.array([track[-1].face.pose for track in tracks])
            centers = np.array([view.face.pose[0] for view in views])
            distances = np.abs((centers - previous[:, :1]) / previous[:, 1:])
            similarities -= self.motion_cost * distances.clip(max=2)
            matches = linear_sum_assignment(similarities, maximize=True)
            for track_index, view_index in zip(*matches, strict=True):
                if similarities[track_index, view_index] >= self.min_similarity:
                    tracks[track_index].append(unmatched.pop(int(view_index)))
        tracks += [[view] for view in unmatched.values()]


def _compute_appearances(views: list[TrackedFace]) -> Array:
    """Return centred unit vectors, so that their products are correlations."""
    patches = [resize(view.crop, (PATCH_SIZE, PATCH_SIZE)) for view in views]
    features = compute_patch_features(np.array(patches, dtype=np.float32))
    return normalize_length(features - features.mean(axis=1, keepdims=True, dtype=np.float64))


def _estimate_quality(view: TrackedFace) -> float:
    """Return the confidence times the sharpness: the mean gradient in the middle of the crop."""
    margin = len(view.crop) // 4
    down, right = np.gradient(view.crop[margin:-margin, margin:-margin])
    return view.face.score * float(np.hypot(down, right).mean())
