"""Validation of a loaded background, its gallery and their members. Each raises ValueError.

The bounds are far outside what training gives, and exclude values that would make scoring overflow.
"""

import numpy as np

from mmcore._validation import check_count
from mmcore.backends.embedding import EmbeddingBackend, EmbeddingModel
from mmcore.backends.gmm_ubm.encoder import SupervectorEncoder, SupervectorStream
from mmcore.backends.gmm_ubm.ubm import UniversalBackgroundModel
from mmcore.backends.templates import TemplateGallery
from mmcore.backends.texture_encoder import TextureEncoder
from mmcore.features.fbank import FbankFrontEnd
from mmcore.mixture.parameters import MixtureParameters
from mmcore.recognizer.background import Background, ModalityBackground
from mmcore.recognizer.face_validation import validate_texture_model
from mmcore.scoring.calibration import N_COHORT_STATISTICS, LlrCalibrator
from mmcore.scoring.projection import EmbeddingProjection
from mmcore.serialization.validation import (
    check_array,
    check_condition,
    check_indices,
    check_ranges,
    check_types,
)

_MAX_VALUE = 1e9
_SCALE_RANGE = 1 / _MAX_VALUE, _MAX_VALUE
_MAX_UNIT_VALUE = 2.0
_MAX_LOG_SLOPE = 20.0


def validate_background(background: Background) -> None:
    """Check the type of each modality."""
    check_types(background, voice=ModalityBackground | None, face=ModalityBackground | None)


def validate_modality_background(background: ModalityBackground) -> None:
    """Check the members' types, and a built-in encoder's parameters against its settings."""
    check_types(
        background,
        backend=EmbeddingBackend,
        model=EmbeddingModel,
        calibrator=LlrCalibrator,
        warning=str | None,
    )
    if isinstance(encoder := background.backend.encoder, SupervectorEncoder):
        check_types(background.model, encoder_parameters=tuple)
        n_features = 0
        for stream, ubm in zip(encoder.streams, background.model.encoder_parameters, strict=True):
            check_condition(isinstance(ubm, UniversalBackgroundModel), "a stream has no UBM")
            n_components, n_bands = ubm.mixture.means.shape
            check_condition(n_bands <= stream.front_end.n_bands, "a UBM has too many bands")
            n_features += n_components * min(n_bands, stream.n_orders)
        check_array(background.model.projection, "mean", n_features)
    elif isinstance(encoder, TextureEncoder):
        validate_texture_model(encoder, background.model)


def validate_embedding_backend(backend: EmbeddingBackend) -> None:
    """Check the ranks, and that the encoder is one."""
    check_count(backend.max_cohort_rank, "max_cohort_rank", 0)
    check_count(backend.nuisance_rank, "nuisance_rank", 0)
    check_condition(hasattr(backend.encoder, "compute_vectors"), "encoder is not an encoder")


def validate_embedding_model(model: EmbeddingModel) -> None:
    """Check the projection's type."""
    check_types(model, projection=EmbeddingProjection)


def validate_projection(projection: EmbeddingProjection) -> None:
    """Check that all arrays have one number of features."""
    n_features = len(check_array(projection, "mean", None, max_abs=_MAX_UNIT_VALUE))
    check_array(projection, "domain_offsets", None, n_features, max_abs=_MAX_UNIT_VALUE)
    check_ranges(projection, ridge=(0, _MAX_VALUE))
    if projection.nuisance_basis is not None:
        check_array(projection, "nuisance_basis", None, n_features, max_abs=_MAX_UNIT_VALUE)
    basis = check_array(projection, "cohort_basis", None, n_features, kinds="")
    is_valid = basis.dtype == np.float16 and np.isfinite(basis).all()
    check_condition(is_valid, "cohort_basis must hold finite float16 values")


def validate_llr_calibrator(calibrator: LlrCalibrator) -> None:
    """Check the coefficients against the number of measures."""
    check_ranges(
        calibrator,
        score_mean=(-_MAX_VALUE, _MAX_VALUE),
        score_std=_SCALE_RANGE,
        cohort_prior_count=(1, _MAX_VALUE),
        tail_scale=_SCALE_RANGE,
        min_outlier_probability=(0, 0.5),
        ranking_cross_weight=(0, 1),
    )
    for name in "max_llr", "outlier_decay", "max_resemblance":
        if getattr(calibrator, name) is not None:
            check_ranges(calibrator, **{name: _SCALE_RANGE})
    low, high, _, stds = check_array(calibrator, "measure_statistics", 4, None, max_abs=_MAX_VALUE)
    is_valid = (low <= high).all() and (stds >= _SCALE_RANGE[0]).all()
    check_condition(is_valid, "measure_statistics has an empty range or a scale of 0")
    check_array(calibrator, "log_slope", 2 + len(stds), max_abs=_MAX_LOG_SLOPE)
    check_array(calibrator, "threshold", 2 + len(stds), max_abs=_MAX_VALUE)
    check_array(calibrator, "cohort_weights", N_COHORT_STATISTICS, max_abs=_MAX_VALUE)


def validate_template_gallery(gallery: TemplateGallery) -> None:
    """Check that every field has one entry per template."""
    codes = check_array(gallery, "codes", None, None, kinds="i")
    check_condition(codes.dtype == np.int8 and codes.size, "codes must be int8, and not empty")
    for name in "steps", "score_scales":
        values = check_array(gallery, name, len(codes), max_abs=_MAX_UNIT_VALUE)
        check_condition((values > 0).all(), f"{name} must be positive")
    check_array(gallery, "quality", len(codes), None, max_abs=_MAX_VALUE)
    check_indices(gallery, "sample_counts", len(codes), 1, 2**31)
    session_counts = check_indices(gallery, "session_counts", len(codes), 1, 2**31)
    check_array(gallery, "session_hashes", int(session_counts.sum()), kinds="i")


def validate_supervector_stream(stream: SupervectorStream) -> None:
    """Check the configuration's ranges."""
    check_types(stream, front_end=FbankFrontEnd, levels=int, n_orders=int)
    check_ranges(stream, levels=(0, 10), n_orders=(1, 128), weight=(0, _MAX_VALUE))


def validate_supervector_encoder(encoder: SupervectorEncoder) -> None:
    """Check the configuration's ranges, and that the streams share their frame timing."""
    check_types(encoder, streams=tuple, telephone_band=tuple)
    is_valid = all(isinstance(stream, SupervectorStream) for stream in encoder.streams)
    check_condition(is_valid, "streams must hold SupervectorStream values")
    front_ends = [stream.front_end for stream in encoder.streams]
    timings = {(item.rate, item.frame_duration, item.hop_duration) for item in front_ends}
    check_condition(len(timings) == 1, "streams must share one rate and frame timing")
    low, high = encoder.telephone_band
    check_condition(100 <= low <= 1000 and 3000 <= high <= 4000, "telephone_band is out of range")
    for name in "ranking_taper", "ranking_durations", "ranking_floors":
        first, second = getattr(encoder, name)
        check_condition(0.01 <= first <= 1e3 and 0.01 <= second <= 1e3, f"{name} is out of range")
    check_ranges(
        encoder,
        relevance_factor=(0.01, 1e6),
        lifter_floor=(0.01, 1),
        lifter_fraction=(0.01, 1),
        compression_exponent=(0.1, 2),
        part_duration=(1, _MAX_VALUE),
        max_telephone_frequency=(0, _MAX_VALUE),
        max_telephone_bass_level=(-100, 100),
    )


def validate_ubm_pair(ubm: UniversalBackgroundModel) -> None:
    """Check that both mixtures have the same bands."""
    check_types(ubm, mixture=MixtureParameters, coarse_mixture=MixtureParameters)
    check_array(ubm.coarse_mixture, "means", None, ubm.mixture.means.shape[1])
