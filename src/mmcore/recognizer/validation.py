"""Validation of a loaded recognizer and its gallery. Each validator raises ValueError."""

import numpy as np

from mmcore._validation import check_count
from mmcore.backends.templates import Embedding, TemplateGallery
from mmcore.recognizer.background import ModalityBackground
from mmcore.recognizer.classic import CepstralGmmScorer, EigenfaceKnnScorer
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.enrolled_files import EnrolledFiles
from mmcore.recognizer.format_1 import Format1FaceScorer, Format1VoiceScorer
from mmcore.recognizer.gallery import Gallery, JointScorers, TemplateScorer
from mmcore.recognizer.recipes import RECIPES
from mmcore.recognizer.recognizer import Recognizer
from mmcore.serialization.validation import check_array, check_condition, check_ranges, check_types

_PRIOR_RANGE = 1e-9, 1 - 1e-9


def validate_config(config: RecognizerConfig) -> None:
    """Check the ranges, which also bound the time that a probe takes."""
    check_count(config.video_frame_count, "video_frame_count")
    check_count(config.max_conflict_windows, "max_conflict_windows")
    check_ranges(
        config,
        min_name_probability=(0.5, 1),
        file_correlation=(0, 1),
        conflict_prior=_PRIOR_RANGE,
        split_conflict_prior=_PRIOR_RANGE,
        enrolled_bystander_prior=_PRIOR_RANGE,
        centrality_std=(0.05, 100),
        main_face_ratio=(1.01, 1000),
        max_recurrence_llr=(0, 100),
        min_recurrence_margin=(0, 100),
        video_frame_count=(1, 100),
        max_speech_duration=(10, 3600),
        window_duration=(0.2, 60),
        min_window_duration=(0.05, 60),
        max_pause_duration=(0.02, 60),
        same_speaker_llr=(-100, 100),
        speaker_change_cost=(0, 100),
        max_turn_gain=(0, 1000),
        min_speaker_duration=(0, 3600),
        max_conflict_windows=(1, 1000),
    )


def _check_subjects(owner: TemplateScorer | JointScorers) -> int:
    check_types(owner, subjects=tuple)
    check_condition(all(isinstance(name, str) for name in owner.subjects), "a name is not a string")
    check_condition(len(set(owner.subjects)) == len(owner.subjects), "a name occurs twice")
    return len(owner.subjects)


def validate_template_scorer(scorer: TemplateScorer) -> None:
    """Check that there is a template for each subject, of the shape that the background gives."""
    subject_count = _check_subjects(scorer)
    templates_type = TemplateGallery if subject_count else type(None)
    check_types(scorer, background=ModalityBackground, templates=templates_type)
    if scorer.templates is None:
        return
    feature_count = len(scorer.background.model.projection.mean)
    check_array(scorer.templates, "codes", subject_count, feature_count, kinds="i")
    # Scoring one template against itself shows whether the calibrator has the same measures.
    vector = scorer.templates.steps[0] * scorer.templates.codes[:1]
    embedding = Embedding(vector.astype(np.float32), scorer.templates.quality[0])
    llrs = scorer.background.compare_embeddings(embedding, [embedding])
    check_condition(np.isfinite(llrs).all(), "the calibration overflows")


def validate_joint_scorers(joint: JointScorers) -> None:
    """Check that the scorers are of one recipe, and that each has a column for every subject."""
    subject_count = _check_subjects(joint)
    check_condition(subject_count, "there are no subjects")
    check_condition(joint.voice or joint.face, "neither voices nor faces are enrolled")
    if joint.format_1_scorers:
        check_types(joint, voice=Format1VoiceScorer | None, face=Format1FaceScorer | None)
    else:
        check_types(joint, voice=CepstralGmmScorer | None, face=EigenfaceKnnScorer | None)
    for scorer in joint.voice, joint.face:
        if isinstance(scorer, Format1VoiceScorer | Format1FaceScorer):
            check_array(scorer.calibrator, "gallery_indices", subject_count, kinds="i")
        elif scorer is not None:
            classes = check_array(scorer.classifier, "classes_", subject_count, kinds="i")
            is_identity = (classes == np.arange(subject_count)).all()
            check_condition(is_identity, "classes_ must be the indices of the subjects")


def validate_enrolled_files(files: EnrolledFiles) -> None:
    """Check that the arrays have one entry for each file."""
    file_count = len(files.file_hashes)
    for name, kinds in ("file_hashes", "i"), ("subject_hashes", "i"), ("is_added", "b"):
        check_array(files, name, file_count, kinds=kinds)


def validate_gallery(gallery: Gallery) -> None:
    """Check that the parts are of one recipe, and that no subject is scored twice."""
    check_types(gallery, joint=JointScorers | None, files=EnrolledFiles)
    scorer_type = TemplateScorer | None if gallery.is_calibrated else type(None)
    check_types(gallery, voice=scorer_type, face=scorer_type)
    check_condition(gallery.voice or gallery.face or gallery.joint, "there is no background")
    joint_subjects = set(gallery.joint.subjects if gallery.joint else ())
    for scorer in filter(None, (gallery.voice, gallery.face)):
        check_condition(joint_subjects.isdisjoint(scorer.subjects), "a name occurs twice")


def validate_recognizer(model: Recognizer) -> None:
    """Check that the gallery is of the recognizer's recipe."""
    check_types(model, gallery_=Gallery, config_=RecognizerConfig, calibration_warning_=str | None)
    check_ranges(model, weight_=(0, 1))
    is_calibrated = RECIPES[model.recipe] is not None
    check_condition(
        model.gallery_.is_calibrated == is_calibrated, f"the gallery is not a {model.recipe} one"
    )
