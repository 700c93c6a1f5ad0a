"""Validation of the scorers that format 1 introduced. Each validator raises ValueError.

A recognizer's features have known units, so its values are also bounded. The bounds are far outside
what training gives, and exclude values that would make scoring overflow or a system singular.
"""

import numpy as np

from mmcore._native import get_thread_count
from mmcore._validation import check_count
from mmcore.features.face.hog import HogDescriptor
from mmcore.features.fbank import FbankFrontEnd
from mmcore.fusion import Calibration
from mmcore.mixture import MixtureClassifier
from mmcore.mixture.parameters import MixtureParameters, validate_parameters
from mmcore.neighbors import KNeighborsClassifier
from mmcore.pca import PCA
from mmcore.recognizer.classic import CepstralGmmScorer, EigenfaceKnnScorer
from mmcore.recognizer.format_1 import (
    Format1Faces,
    Format1FaceScorer,
    Format1Speakers,
    Format1Ubm,
    Format1VoiceScorer,
    TnormCalibrator,
)
from mmcore.recognizer.inputs import SAMPLE_RATE_RANGE
from mmcore.serialization.validation import (
    POSITIVE_RANGE,
    check_array,
    check_condition,
    check_indices,
    check_ranges,
    check_types,
)

_MAX_LOG_POWER = 1e3  # nats
_UBM_EIGENVALUE_RANGE = 1e-6, 1e6  # nats**2
_MAX_UNIT_VALUE = 2.0  # For pixels and the entries of unit vectors.
_MAX_FEATURE_VALUE = 1e6  # For cepstra, projections and normalized scores.
_MAX_LOG_SLOPE = 100.0
_N_CEPSTRA = 12


def validate_calibrator(calibrator: TnormCalibrator) -> None:
    """Check the ranges of the normalization and calibration parameters."""
    check_types(calibrator, calibration=Calibration)
    check_ranges(calibrator, nontarget_variance=POSITIVE_RANGE, typical_slope=POSITIVE_RANGE)
    check_ranges(calibrator, n_calibration_subjects=(0, 2**31))
    check_indices(calibrator, "gallery_indices", None, -1, 2**31)
    calibration, limit = calibrator.calibration, _MAX_FEATURE_VALUE
    check_ranges(calibration, centre=(-limit, limit))
    check_array(calibration, "log_slope", None, max_abs=_MAX_LOG_SLOPE)
    check_array(calibration, "threshold", None, max_abs=limit)
    check_array(calibration, "quality_range", 2, None, max_abs=limit)


def validate_ubm_mixture(mixture: MixtureParameters) -> None:
    """Check the memory layout that the kernels need, and the covariances' conditioning."""
    validate_parameters(mixture.weights, mixture.means, mixture.covariances, "full")
    for name in "weights", "means", "covariances":
        array = getattr(mixture, name)
        is_float64 = isinstance(array, np.ndarray) and array.dtype == np.float64
        check_condition(is_float64 and array.flags.c_contiguous, f"{name} must be float64, C order")
    check_condition(mixture.n_threads == 1, "n_threads must be 1")
    check_array(mixture, "means", None, None, max_abs=_MAX_LOG_POWER)
    low, high = _UBM_EIGENVALUE_RANGE
    for index, eigenvalues in enumerate(np.linalg.eigvalsh(mixture.covariances)):
        check_condition(
            low <= eigenvalues[0] and eigenvalues[-1] <= high,
            f"the covariance of component {index} is singular or badly scaled: its eigenvalues "
            f"must be from {low:g} to {high:g}",
        )


def validate_front_end(front_end: FbankFrontEnd) -> None:
    """Check the configuration's ranges, and that it gives a filterbank."""
    check_ranges(
        front_end,
        rate=SAMPLE_RATE_RANGE,
        n_bands=(8, 128),
        frame_duration=(0.01, 0.08),
        hop_duration=(0.002, 0.08),
        min_frequency=(0, 1000),
        max_frequency=(3000, 1e6),
    )
    _ = front_end.analysis


def validate_ubm(ubm: Format1Ubm) -> None:
    """Check that both mixtures have the same bands, which the front end provides."""
    check_types(
        ubm, front_end=FbankFrontEnd, mixture=MixtureParameters, coarse_mixture=MixtureParameters
    )
    n_bands = ubm.mixture.means.shape[1]
    check_condition(n_bands <= ubm.front_end.n_bands, "the UBM has more bands than the front end")
    check_array(ubm.coarse_mixture, "means", None, n_bands)


def validate_speaker_models(speakers: Format1Speakers) -> None:
    """Check the mean offsets against the UBM."""
    check_types(speakers, ubm=Format1Ubm)
    shape = speakers.ubm.mixture.means.shape
    check_array(speakers, "mean_offsets", None, *shape, max_abs=_MAX_LOG_POWER)


def validate_hog_descriptor(descriptor: HogDescriptor) -> None:
    """Check the configuration's ranges."""
    for name in "image_size", "n_cells", "n_orientations":
        count = check_count(getattr(descriptor, name), name)
        check_condition(count % 2 == 0, f"{name} must be even, not {count}")
    check_ranges(
        descriptor,
        image_size=(16, 512),
        n_cells=(2, 32),
        n_orientations=(2, 32),
        grid_extent=(0.5, 1),
        blur_sigma=(0.001, 1),
        contrast_sigma=(0.001, 1),
        shift_step=(0, 0.1),
        scale_step=(0, 0.2),
    )


def validate_face_gallery(faces: Format1Faces) -> None:
    """Check the arrays against the descriptor, and that every label has an image."""
    check_types(faces, descriptor=HogDescriptor)
    n_features = faces.descriptor.n_features
    check_array(faces, "mean", n_features, max_abs=_MAX_UNIT_VALUE)
    check_array(faces, "wccn_basis", None, n_features, max_abs=_MAX_UNIT_VALUE)
    n_images = len(check_array(faces, "vectors", None, n_features, max_abs=_MAX_UNIT_VALUE))
    image_counts = np.bincount(check_indices(faces, "labels", n_images, 0, n_images))
    check_condition(image_counts.all(), "labels must be consecutive")


def _check_calibrator_shapes(
    calibrator: TnormCalibrator, n_templates: int, n_measures: int
) -> None:
    check_condition(n_templates, "there are no templates")
    check_indices(calibrator, "gallery_indices", None, -1, n_templates)
    check_array(calibrator.calibration, "quality_range", 2, n_measures)


def validate_gmm_ubm(stored: Format1VoiceScorer) -> None:
    """Check the calibrator against the speaker models."""
    check_types(stored, speakers=Format1Speakers, calibrator=TnormCalibrator)
    _check_calibrator_shapes(stored.calibrator, len(stored.speakers.mean_offsets), n_measures=2)


def validate_hog_wccn(stored: Format1FaceScorer) -> None:
    """Check the calibrator against the face gallery."""
    check_types(stored, faces=Format1Faces, calibrator=TnormCalibrator)
    _check_calibrator_shapes(stored.calibrator, len(np.unique(stored.faces.labels)), n_measures=0)


def validate_cepstral_gmm(stored: CepstralGmmScorer) -> None:
    """Check the sample rate and thread counts, and that the mixtures model cepstra."""
    check_types(stored, vad_front_end=FbankFrontEnd, classifier=MixtureClassifier)
    check_ranges(stored, rate=SAMPLE_RATE_RANGE)
    get_thread_count(stored.classifier.n_threads)
    for mixture in stored.classifier.mixtures_:
        get_thread_count(mixture.n_threads)
        check_array(mixture, "means_", None, _N_CEPSTRA, max_abs=_MAX_FEATURE_VALUE)


def validate_eigenface_knn(stored: EigenfaceKnnScorer) -> None:
    """Check that the image shape, the PCA and the classifier agree."""
    check_types(stored, image_shape=tuple, pca=PCA, classifier=KNeighborsClassifier)
    height, width = (check_count(side, "image_shape") for side in stored.image_shape)
    classifier = stored.classifier
    shape = classifier.n_features_in_, height * width
    check_array(stored.pca, "components_", *shape, max_abs=_MAX_UNIT_VALUE)
    check_array(stored.pca, "mean_", None, max_abs=_MAX_UNIT_VALUE)
    n_images = len(check_array(classifier, "rows_", None, None, max_abs=_MAX_FEATURE_VALUE))
    check_count(classifier.n_neighbors, "n_neighbors")
    check_ranges(classifier, n_neighbors=(1, n_images))
