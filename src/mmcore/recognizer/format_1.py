"""The robust recipe's scorers in format 1 files, which were trained on the enrolled subjects.

They are only loaded, never trained. Their scores are unchanged, and `format_1_limits` corrects the
decisions, which such a small population made overconfident.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array, Floats, Indices
from mmcore.backends.gmm_ubm.backend import GmmUbmBackend, SpeakerModels
from mmcore.backends.gmm_ubm.ubm import UniversalBackgroundModel
from mmcore.backends.hog_wccn import FaceGallery, HogWccnBackend, WccnProjection
from mmcore.backends.protocol import Waveform
from mmcore.features.face.alignment import ImagePyramid
from mmcore.features.face.hog import HogDescriptor
from mmcore.features.fbank import FbankFrontEnd
from mmcore.fusion import Calibration
from mmcore.mixture.parameters import MixtureParameters
from mmcore.recognizer.classic import compute_raw_scores
from mmcore.recognizer.sources import FaceView, Photograph
from mmcore.scoring.normalization import apply_tnorm

# The random match probability was estimated as if from at least this many subjects.
_MIN_CALIBRATION_SUBJECTS = 8
# An image is a crop if a face's box is at least this fraction of its size.
_MIN_CROP_FRACTION = 0.5
# So is one with no detected face, if its side in pixels is at most the first number; or at most the
# second, and its raw score is above those of textures.
_MAX_THUMBNAIL_SIDE, _MAX_UNDETECTED_CROP_SIDE, _MAX_TEXTURE_SCORE = 160, 512, 0.4
# The framings of a face in a larger image: widths and heights in sides of the face's box.
_FRAMINGS = [(side, aspect * side) for side in (0.6, 0.8, 1, 1.25, 1.6, 2) for aspect in (1, 1.25)]
_PATCH_EXTENT, _PATCH_SIZE = 2.5, 200  # All framings are cut from one square patch.


@dataclass(frozen=True, eq=False)
class TnormCalibrator:
    """Maps raw scores to log-likelihood ratios (LLRs) by T-norm and logistic regression.

    Attributes
    ----------
    nontarget_variance : float
        The mean variance of one probe's non-target scores.
    calibration : Calibration
    typical_slope : float
        The slope of `calibration` at the median quality of the training files.
    gallery_indices : ndarray of shape (n_subjects,)
        Each enrolled subject's column in the raw scores, which also cover the background subjects.
        It is -1 for a subject without this modality, whose LLR is always 0.
    n_calibration_subjects : int
    """

    nontarget_variance: float
    calibration: Calibration
    typical_slope: float
    gallery_indices: Indices
    n_calibration_subjects: int

    def compute_llrs(self, scores: Floats, quality: Floats) -> Floats:
        """Map one probe's raw scores, (n_templates,), to LLRs, (n_subjects,)."""
        if len(scores) < 2:  # T-norm has no cohort.
            return np.zeros(len(self.gallery_indices))
        normalized = apply_tnorm(scores[None], self.nontarget_variance)
        llrs = self.calibration.llr(normalized, quality=quality[None])[0]
        is_enrolled = self.gallery_indices >= 0
        # A probe that matches a background subject is correspondingly likelier to be out of set.
        background_llrs = np.delete(llrs, self.gallery_indices[is_enrolled])
        background_llrs -= np.log(max(len(background_llrs), 1))
        # An out-of-set subject may also match an enrolled one by chance. Separating n subjects
        # bounds the random match probability only to about 1 / (n (n - 1)).
        n_subjects = max(len(scores), _MIN_CALIBRATION_SUBJECTS)
        random_match_llrs = llrs - np.log(n_subjects * (n_subjects - 1))
        llrs -= np.logaddexp.reduce(np.append(background_llrs, random_match_llrs), initial=0.0)
        return np.where(is_enrolled, llrs[self.gallery_indices], 0.0)

    def remove_subject(self, index: int) -> tuple[Self, int]:
        """Return a copy without one subject, and the index of the template to remove, or -1."""
        removed = int(self.gallery_indices[index])
        indices = np.delete(self.gallery_indices, index)
        return replace(
            self, gallery_indices=indices - (removed >= 0) * (indices > removed)
        ), removed


@dataclass(frozen=True, eq=False)
class Format1Ubm:
    """A `UniversalBackgroundModel` and its front end."""

    front_end: FbankFrontEnd
    mixture: MixtureParameters
    coarse_mixture: MixtureParameters


@dataclass(frozen=True, eq=False)
class Format1Speakers:
    """The UBM, and `SpeakerModels.mean_offsets`."""

    ubm: Format1Ubm
    mean_offsets: Array


@dataclass(frozen=True, eq=False)
class Format1VoiceScorer:
    """A `GmmUbmBackend` with its speakers and its calibration."""

    speakers: Format1Speakers
    calibrator: TnormCalibrator

    @property
    def template_count(self) -> int:
        """The number of enrolled and background speakers."""
        return len(self.speakers.mean_offsets)

    @cached_property
    def _models(self) -> tuple[GmmUbmBackend, UniversalBackgroundModel, SpeakerModels]:
        stored = self.speakers.ubm
        backend = GmmUbmBackend(stored.front_end)
        ubm = UniversalBackgroundModel(stored.mixture, stored.coarse_mixture)
        return backend, ubm, backend.build_gallery(ubm, list(self.speakers.mean_offsets))

    def score_media(self, waveform: Waveform) -> Floats | None:
        """Return the LLRs, (n_subjects,), or None if there is no speech."""
        result = compute_raw_scores(*self._models, waveform)
        return None if result is None else self.calibrator.compute_llrs(*result)

    def remove_subject(self, index: int) -> Self:
        """Return a copy without the subject at `index`."""
        calibrator, removed = self.calibrator.remove_subject(index)
        offsets = self.speakers.mean_offsets[np.arange(self.template_count) != removed]
        return type(self)(replace(self.speakers, mean_offsets=offsets), calibrator)


@dataclass(frozen=True, eq=False)
class Format1Faces:
    """A descriptor, and the fields of a `WccnProjection` and a `FaceGallery`."""

    descriptor: HogDescriptor
    mean: Floats
    wccn_basis: Array
    vectors: Floats
    labels: Indices


@dataclass(frozen=True, eq=False)
class Format1FaceScorer:
    """A `HogWccnBackend` with its gallery of crops, which were not aligned, and its calibration."""

    faces: Format1Faces
    calibrator: TnormCalibrator

    @property
    def template_count(self) -> int:
        """The number of enrolled and background subjects."""
        return int(self.faces.labels.max()) + 1

    def score_media(self, view: FaceView) -> Floats | None:
        """Return the LLRs, (n_subjects,), or None for a blank image."""
        results = filter(None, map(self._compute_raw_scores, _list_crops(view)))
        # The file does not say how its images were framed, so the best match shows it.
        result = max(results, key=lambda item: item[0].max(), default=None)
        return None if result is None else self.calibrator.compute_llrs(*result)

    def remove_subject(self, index: int) -> Self:
        """Return a copy without the subject at `index`."""
        calibrator, removed = self.calibrator.remove_subject(index)
        is_kept = self.faces.labels != removed
        labels = self.faces.labels[is_kept]
        labels = labels - (removed >= 0) * (labels > removed)
        faces = replace(self.faces, vectors=self.faces.vectors[is_kept], labels=labels)
        return type(self)(faces, calibrator)

    def resembles_crop(self, photograph: Photograph) -> bool:
        """Return whether an image in which no face was detected may still be a crop of one."""
        side = int(max(photograph.rgb.pixels.shape))
        if not _MAX_THUMBNAIL_SIDE < side <= _MAX_UNDETECTED_CROP_SIDE:
            return side <= _MAX_THUMBNAIL_SIDE
        result = self._compute_raw_scores(photograph.gray)
        return result is not None and bool(result[0].max() > _MAX_TEXTURE_SCORE)

    def _compute_raw_scores(self, crop: Floats) -> tuple[Floats, Floats] | None:
        faces = self.faces
        return compute_raw_scores(
            HogWccnBackend(faces.descriptor),
            WccnProjection(faces.mean, faces.wccn_basis),
            FaceGallery(faces.vectors, faces.labels),
            crop,
        )


def _list_crops(view: FaceView) -> list[Floats]:
    """Return a crop as it is, or each framing of a face in a larger image."""
    photograph, face = view.photograph, view.face
    if (
        face is None
        or abs(face.pose[1]) ** 2 >= _MIN_CROP_FRACTION**2 * photograph.rgb.pixels.size / 3
    ):
        return [photograph.gray]
    pyramid = ImagePyramid(photograph.rgb.pixels)
    patch = pyramid.sample_patches(face.pose[None], _PATCH_EXTENT, _PATCH_SIZE)[0].astype(float)
    margins = np.rint((1 - np.array(_FRAMINGS) / _PATCH_EXTENT) * _PATCH_SIZE / 2).astype(int)
    crops = [patch[top : _PATCH_SIZE - top, left : _PATCH_SIZE - left] for left, top in margins]
    # Whole photographs may have been enrolled.
    return [*crops, pyramid.levels[0] / 255] if view.is_main else crops
