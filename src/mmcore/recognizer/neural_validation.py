"""Validation of the loaded encoders of networks and callables. Each validator raises ValueError."""

import numpy as np

from mmcore._validation import check_choice, check_count
from mmcore.backends.gmm_ubm.encoder import SupervectorEncoder
from mmcore.backends.gmm_ubm.ubm import UniversalBackgroundModel
from mmcore.backends.pretrained.encoders import ExternalFaceEncoder, ExternalVoiceEncoder
from mmcore.backends.pretrained.fused_voice import FusedVoiceEncoder, FusedVoiceParameters
from mmcore.backends.pretrained.source import EncoderSource, list_model_names
from mmcore.backends.pretrained.yunet import CANVAS_SIZE, YuNetDetector
from mmcore.features.speech_windows import SpeechWindower
from mmcore.recognizer.inputs import SAMPLE_RATE_RANGE
from mmcore.recognizer.sources import MODALITIES
from mmcore.serialization.validation import check_array, check_condition, check_ranges, check_types


def validate_encoder_source(source: EncoderSource) -> None:
    """Check the kind, the name, and that a fingerprint is a unit vector."""
    check_choice(source.modality, "modality", MODALITIES)
    check_choice(source.kind, "kind", ("model", "file", "callable"))
    check_types(source, name=str, sha256=str | None)
    if source.kind == "model":
        check_choice(source.name, "name", list_model_names(source.modality))
    if source.fingerprint is not None:
        length = np.linalg.norm(check_array(source, "fingerprint", None, max_abs=1))
        check_condition(abs(length - 1) < 1e-3, "fingerprint is not a unit vector")


def validate_voice_encoder(encoder: ExternalVoiceEncoder) -> None:
    """Check the members and the rate."""
    check_types(encoder, source=EncoderSource, sample_rate=int, windower=SpeechWindower)
    check_choice(encoder.source.modality, "modality", ["voice"])
    check_ranges(encoder, sample_rate=SAMPLE_RATE_RANGE)


def validate_face_encoder(encoder: ExternalFaceEncoder) -> None:
    """Check the members."""
    check_types(encoder, source=EncoderSource, detector=YuNetDetector | None)
    check_choice(encoder.source.modality, "modality", ["face"])


def validate_fused_encoder(encoder: FusedVoiceEncoder) -> None:
    """Check the members and the configuration's ranges."""
    check_types(
        encoder,
        source=EncoderSource,
        supervector_encoder=SupervectorEncoder,
        windower=SpeechWindower,
    )
    check_choice(encoder.source.modality, "modality", ["voice"])
    check_choice(encoder.source.kind, "kind", ("model", "file"))
    check_ranges(encoder, supervector_weight=(0, 1), whitening_regularization=(0, 1e6))
    start, stop = encoder.telephone_bands
    check_count(stop, "telephone_bands[1]", check_count(start, "telephone_bands[0]", 0) + 1)


def validate_fused_parameters(parameters: FusedVoiceParameters) -> None:
    """Check that both arrays have one number of features."""
    check_types(parameters, ubms=tuple)
    is_valid = all(isinstance(ubm, UniversalBackgroundModel) for ubm in parameters.ubms)
    check_condition(is_valid, "ubms must hold UBMs")
    n_features = check_array(parameters, "channel_means", 2, None, max_abs=1).shape[1]
    check_array(parameters, "whitening", n_features, n_features, max_abs=1e9)


def validate_windower(windower: SpeechWindower) -> None:
    """Check the ranges, which also bound the network's memory."""
    check_count(windower.max_window_count, "max_window_count")
    check_ranges(
        windower, speech_margin=(0, 60), max_window_duration=(1, 60), max_window_count=(1, 1000)
    )


def validate_detector(detector: YuNetDetector) -> None:
    """Check the ranges, which also bound the number of candidates."""
    check_ranges(
        detector,
        min_score=(0.1, 1),
        min_candidate_score=(0.1, 1),
        max_overlap=(0, 0.9),
        min_reliable_size=(0, CANVAS_SIZE),
        max_reliable_size=(1, CANVAS_SIZE),
    )
