"""The names that a model file stores, and the classes and attributes that they stand for.

The stored names are the format. After renaming a class or a field, change only its Python name in
`SCHEMA`. A class is imported when a file refers to it, so that loading a mixture stays light, and
so that later layers can read files: the recognizer loads its shipped backgrounds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class ClassSchema:
    """How the instances of one class are stored.

    Attributes
    ----------
    class_path : str
        ``"module:Class"``, with the module relative to ``mmcore``.
    validator_path : str
        ``"module:function"``, likewise, where the module ``validation`` is this package's. The
        function takes a loaded instance, whose members have passed their own validators, and raises
        ValueError. It may be a method, as in ``"module:Class.validate"``.
    arguments : mapping of str to str
        The constructor argument for each stored name.
    state : mapping of str to str
        The fitted attribute for each stored name. An instance need not have all of them, and
        one that a user added, with a trailing underscore, is stored under its own name.
    encoder_arguments : tuple of str
        The arguments that the keywords of `load` replace. A callable is stored as None.
    transient : tuple of str
        The constructor arguments and fitted attributes that are not stored.
    binds_encoder : bool
        Whether a loaded instance is replaced by ``instance.bind_encoder(argument)``, with the
        argument of `load` for ``instance.modality``, or None.
    is_model : bool
        Whether an instance may be the root of a file.
    is_biometric : bool
        Whether a new file is accessible only to its owner.
    migration_path : str, optional
        The function that takes the new instance and the stored fitted attributes, of any format
        version, and returns those of the current one.
    """

    class_path: str
    validator_path: str
    arguments: Mapping[str, str]
    state: Mapping[str, str] = field(default_factory=dict)
    encoder_arguments: tuple[str, ...] = ()
    transient: tuple[str, ...] = ()
    binds_encoder: bool = False
    is_model: bool = False
    is_biometric: bool = False
    migration_path: str | None = None

    def validate_instance(self, instance: object) -> None:
        """Run the validator."""
        is_local = self.validator_path.startswith("validation:")
        import_object("serialization." * is_local + self.validator_path)(instance)


def import_object(path: str) -> Any:
    """Import a module or ``"module:name"``, relative to ``mmcore``."""
    return resolve_name(f"mmcore.{path}")


def _map_names(unchanged: str = "", /, **renamed: str) -> dict[str, str]:
    """Map stored names to Python names. `unchanged` lists those that are equal, between spaces."""
    return {name: name for name in unchanged.split()} | renamed


_FEATURES = "n_features_in_ feature_names_in_"
_EM_ARGUMENTS = (
    "n_components covariance_type tol reg_covar max_iter n_init init_params random_state n_threads"
    " covariance_prior variance_floor"
)

SCHEMA = {
    "GaussianMixture": ClassSchema(
        "mixture.gaussian:GaussianMixture",
        "validation:validate_mixture",
        _map_names(
            f"{_EM_ARGUMENTS} weights_init means_init precisions_init covariances_init "
            "fixed_weights fixed_means fixed_covariances warm_start verbose verbose_interval"
        ),
        _map_names(
            f"{_FEATURES} covariance_type_ weights_ means_ covariances_ n_parameters_ "
            "fitted_with_errors_ converged_ n_iter_ log_likelihood_history_ lower_bounds_ "
            "lower_bound_ outlier_indices_ n_samples_seen_ observed_fraction_ selection_results_"
        ),
        is_model=True,
    ),
    "BayesianGaussianMixture": ClassSchema(
        "mixture.bayesian:BayesianGaussianMixture",
        "validation:validate_mixture",
        _map_names(
            "n_components covariance_type tol reg_covar max_iter n_init init_params random_state "
            "n_threads warm_start verbose verbose_interval weight_concentration_prior_type "
            "weight_concentration_prior mean_precision_prior mean_prior degrees_of_freedom_prior "
            "covariance_prior"
        ),
        _map_names(
            f"{_FEATURES} covariance_type_ weights_ means_ covariances_ n_parameters_ "
            "fitted_with_errors_ converged_ n_iter_ lower_bounds_ lower_bound_ outlier_indices_ "
            "weight_concentration_ mean_precision_ degrees_of_freedom_ weight_concentration_prior_ "
            "mean_precision_prior_ mean_prior_ degrees_of_freedom_prior_ covariance_prior_"
        ),
        is_model=True,
    ),
    "MixtureClassifier": ClassSchema(
        "mixture.classifier:MixtureClassifier",
        "validation:validate_mixture_classifier",
        _map_names(_EM_ARGUMENTS),
        _map_names(f"{_FEATURES} classes_ mixtures_"),
        is_model=True,
    ),
    "KNeighborsClassifier": ClassSchema(
        "neighbors:KNeighborsClassifier",
        "validation:validate_neighbors_classifier",
        _map_names("n_neighbors"),
        _map_names(f"{_FEATURES} rows_ classes_ row_classes_"),
        is_model=True,
    ),
    "PCA": ClassSchema(
        "pca:PCA",
        "validation:validate_pca",
        _map_names("n_components energy squared whiten"),
        _map_names(
            f"{_FEATURES} n_components_ n_samples_ mean_ components_ singular_values_ "
            "explained_variance_ explained_variance_ratio_ noise_variance_"
        ),
        is_model=True,
    ),
    "PLDA": ClassSchema(
        "scoring.plda:PLDA",
        "validation:validate_plda",
        _map_names("n_components shrinkage tol max_iter"),
        _map_names(
            f"{_FEATURES} mean_ between_covariance_ within_covariance_ log_likelihood_history_ "
            "n_iter_ converged_"
        ),
        is_model=True,
    ),
    "Calibration": ClassSchema(
        "fusion:Calibration",
        "validation:validate_calibration",
        _map_names("centre spread log_slope threshold quality_range"),
        is_model=True,
    ),
    "Recognizer": ClassSchema(
        "recognizer.recognizer:Recognizer",
        "recognizer.validation:validate_recognizer",
        _map_names("recipe voice_encoder face_encoder"),
        _map_names("gallery_ config_ weight_ calibration_warning_"),
        encoder_arguments=("voice_encoder", "face_encoder"),
        transient=("enrollment_summary_",),
        is_model=True,
        is_biometric=True,
        migration_path="recognizer.migration:migrate_state",
    ),
    "RecognizerConfig": ClassSchema(
        "recognizer.config:RecognizerConfig",
        "recognizer.validation:validate_config",
        _map_names(
            "min_name_probability file_correlation conflict_prior split_conflict_prior "
            "enrolled_bystander_prior "
            "centrality_std main_face_ratio max_recurrence_llr min_recurrence_margin "
            "video_frame_count max_speech_duration window_duration min_window_duration "
            "max_pause_duration same_speaker_llr speaker_change_cost min_speaker_duration "
            "max_turn_gain max_conflict_windows"
        ),
    ),
    "Gallery": ClassSchema(
        "recognizer.gallery:Gallery",
        "recognizer.validation:validate_gallery",
        _map_names("voice face joint files"),
    ),
    "EnrolledFiles": ClassSchema(
        "recognizer.enrolled_files:EnrolledFiles",
        "recognizer.validation:validate_enrolled_files",
        _map_names("file_hashes subject_hashes is_added"),
    ),
    "TemplateScorer": ClassSchema(
        "recognizer.gallery:TemplateScorer",
        "recognizer.validation:validate_template_scorer",
        _map_names("background subjects templates"),
    ),
    "JointScorers": ClassSchema(
        "recognizer.gallery:JointScorers",
        "recognizer.validation:validate_joint_scorers",
        _map_names("subjects voice face"),
    ),
    "PopulationBackground": ClassSchema(
        "recognizer.background:Background",
        "recognizer.background_validation:validate_background",
        _map_names("voice face"),
        is_model=True,
    ),
    "ModalityBackground": ClassSchema(
        "recognizer.background:ModalityBackground",
        "recognizer.background_validation:validate_modality_background",
        _map_names("backend model calibrator warning"),
        is_model=True,
    ),
    "EmbeddingBackend": ClassSchema(
        "backends.embedding:EmbeddingBackend",
        "recognizer.background_validation:validate_embedding_backend",
        _map_names("encoder max_cohort_rank nuisance_rank"),
    ),
    "EmbeddingModel": ClassSchema(
        "backends.embedding:EmbeddingModel",
        "recognizer.background_validation:validate_embedding_model",
        _map_names("encoder_parameters projection"),
    ),
    "EmbeddingProjection": ClassSchema(
        "scoring.projection:EmbeddingProjection",
        "recognizer.background_validation:validate_projection",
        _map_names("mean domain_offsets cohort_basis nuisance_basis ridge"),
    ),
    "LlrCalibrator": ClassSchema(
        "scoring.calibration:LlrCalibrator",
        "recognizer.background_validation:validate_llr_calibrator",
        _map_names(
            "score_mean score_std measure_statistics log_slope threshold cohort_weights "
            "cohort_prior_count tail_scale max_llr outlier_decay min_outlier_probability "
            "max_resemblance ranking_cross_weight"
        ),
    ),
    "TemplateGallery": ClassSchema(
        "backends.templates:TemplateGallery",
        "recognizer.background_validation:validate_template_gallery",
        _map_names("codes steps score_scales sample_counts quality session_counts session_hashes"),
    ),
    "TextureEncoder": ClassSchema(
        "backends.texture_encoder:TextureEncoder",
        "recognizer.face_validation:validate_texture_encoder",
        _map_names(
            "warper filters filter_weights grid wccn_rank wccn_shrinkage augmenter typical_cosine"
        ),
    ),
    "TextureProjection": ClassSchema(
        "backends.texture_encoder:TextureProjection",
        "recognizer.face_validation:validate_texture_projection",
        _map_names("mean channel_scales wccn_basis"),
    ),
    "GaborFilter": ClassSchema(
        "features.face.texture:GaborFilter",
        "recognizer.face_validation:validate_texture_filter",
        _map_names("wavelength n_orientations is_signed contrast_sigma contrast_floor"),
    ),
    "GradientFilter": ClassSchema(
        "features.face.texture:GradientFilter",
        "recognizer.face_validation:validate_texture_filter",
        _map_names("n_orientations blur_sigma contrast_sigma contrast_floor"),
    ),
    "PoolingGrid": ClassSchema(
        "features.face.texture:PoolingGrid",
        "recognizer.face_validation:validate_pooling_grid",
        _map_names("n_rows n_columns height width exponent"),
    ),
    "FaceWarper": ClassSchema(
        "features.face.warping:FaceWarper",
        "recognizer.face_validation:validate_face_warper",
        _map_names("mean_face region_sigma match_weight shift_std"),
    ),
    "FaceAugmenter": ClassSchema(
        "features.face.augmentation:FaceAugmenter",
        "recognizer.face_validation:validate_face_augmenter",
        _map_names(
            "rotation_std perspective_std aspect_std expression_std misalignment_std shading_std "
            "gamma_std min_face_size max_face_size max_blur_sigma max_noise_ratio min_jpeg_quality "
            "min_crop_radius degradation_probability"
        ),
    ),
    "SupervectorEncoder": ClassSchema(
        "backends.gmm_ubm.encoder:SupervectorEncoder",
        "recognizer.background_validation:validate_supervector_encoder",
        _map_names(
            "streams relevance_factor lifter_floor lifter_fraction compression_exponent "
            "part_duration telephone_band max_telephone_frequency max_telephone_bass_level "
            "ranking_taper ranking_durations ranking_floors"
        ),
    ),
    "SupervectorStream": ClassSchema(
        "backends.gmm_ubm.encoder:SupervectorStream",
        "recognizer.background_validation:validate_supervector_stream",
        _map_names("front_end levels n_orders weight"),
    ),
    "UniversalBackgroundModel": ClassSchema(
        "backends.gmm_ubm.ubm:UniversalBackgroundModel",
        "recognizer.background_validation:validate_ubm_pair",
        _map_names("mixture coarse_mixture"),
    ),
    "EncoderSource": ClassSchema(
        "backends.pretrained.source:EncoderSource",
        "recognizer.neural_validation:validate_encoder_source",
        _map_names("modality kind name sha256 fingerprint"),
        transient=("function",),
        binds_encoder=True,
    ),
    "ExternalVoiceEncoder": ClassSchema(
        "backends.pretrained.encoders:ExternalVoiceEncoder",
        "recognizer.neural_validation:validate_voice_encoder",
        _map_names("source sample_rate windower"),
    ),
    "ExternalFaceEncoder": ClassSchema(
        "backends.pretrained.encoders:ExternalFaceEncoder",
        "recognizer.neural_validation:validate_face_encoder",
        _map_names("source detector"),
    ),
    "FusedVoiceEncoder": ClassSchema(
        "backends.pretrained.fused_voice:FusedVoiceEncoder",
        "recognizer.neural_validation:validate_fused_encoder",
        _map_names(
            "source supervector_encoder supervector_weight telephone_bands "
            "whitening_regularization windower"
        ),
    ),
    "FusedVoiceParameters": ClassSchema(
        "backends.pretrained.fused_voice:FusedVoiceParameters",
        "recognizer.neural_validation:validate_fused_parameters",
        _map_names("ubms channel_means whitening"),
    ),
    "SpeechWindower": ClassSchema(
        "features.speech_windows:SpeechWindower",
        "recognizer.neural_validation:validate_windower",
        _map_names("speech_margin max_window_duration max_window_count"),
    ),
    "YuNetDetector": ClassSchema(
        "backends.pretrained.yunet:YuNetDetector",
        "recognizer.neural_validation:validate_detector",
        _map_names("min_score min_candidate_score max_overlap min_reliable_size max_reliable_size"),
        binds_encoder=True,
    ),
    "Parameters": ClassSchema(
        "mixture.parameters:MixtureParameters",
        "recognizer.format_1_validation:validate_ubm_mixture",
        _map_names("weights means covariances n_threads"),
    ),
    "Evidence": ClassSchema(
        "recognizer.format_1:TnormCalibrator",
        "recognizer.format_1_validation:validate_calibrator",
        _map_names(
            variance="nontarget_variance",
            calibration="calibration",
            strength="typical_slope",
            columns="gallery_indices",
            n_compared="n_calibration_subjects",
        ),
    ),
    "FrontEnd": ClassSchema(
        "features.fbank:FbankFrontEnd",
        "recognizer.format_1_validation:validate_front_end",
        _map_names("rate n_bands frame_duration hop_duration min_frequency max_frequency"),
    ),
    "FaceDescriptor": ClassSchema(
        "features.face.hog:HogDescriptor",
        "recognizer.format_1_validation:validate_hog_descriptor",
        _map_names(
            size="image_size",
            cells="n_cells",
            directions="n_orientations",
            extent="grid_extent",
            blur="blur_sigma",
            contrast_radius="contrast_sigma",
            shift="shift_step",
            zoom="scale_step",
        ),
    ),
    "Background": ClassSchema(
        "recognizer.format_1:Format1Ubm",
        "recognizer.format_1_validation:validate_ubm",
        _map_names("front_end mixture", outline="coarse_mixture"),
    ),
    "VoiceModel": ClassSchema(
        "recognizer.format_1:Format1Speakers",
        "recognizer.format_1_validation:validate_speaker_models",
        _map_names(background="ubm", shifts="mean_offsets"),
    ),
    "FaceModel": ClassSchema(
        "recognizer.format_1:Format1Faces",
        "recognizer.format_1_validation:validate_face_gallery",
        _map_names("descriptor mean", nuisances="wccn_basis", gallery="vectors", labels="labels"),
    ),
    "RobustVoice": ClassSchema(
        "recognizer.format_1:Format1VoiceScorer",
        "recognizer.format_1_validation:validate_gmm_ubm",
        _map_names(model="speakers", evidence="calibrator"),
    ),
    "RobustFace": ClassSchema(
        "recognizer.format_1:Format1FaceScorer",
        "recognizer.format_1_validation:validate_hog_wccn",
        _map_names(model="faces", evidence="calibrator"),
    ),
    "ClassicVoice": ClassSchema(
        "recognizer.classic:CepstralGmmScorer",
        "recognizer.format_1_validation:validate_cepstral_gmm",
        _map_names("rate", detector="vad_front_end", mixtures="classifier"),
    ),
    "ClassicFace": ClassSchema(
        "recognizer.classic:EigenfaceKnnScorer",
        "recognizer.format_1_validation:validate_eigenface_knn",
        _map_names(shape="image_shape", pca="pca", voters="classifier"),
    ),
}


def find_stored_name(instance: object) -> str | None:
    """Return the stored name of the exact class of `instance`, or None if it has no schema."""
    instance_class = type(instance)
    for stored_name, schema in SCHEMA.items():
        # Comparing the names first avoids importing every other class.
        is_named = schema.class_path.endswith(f":{instance_class.__name__}")
        if is_named and import_object(schema.class_path) is instance_class:
            return stored_name
    return None
