"""Enrollment, identification and verification."""

from __future__ import annotations  # Keeps the aliases unexpanded in help().

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mmcore._estimator import NotFittedError
from mmcore._parallel import create_fork_safe_lock
from mmcore._progress import ProgressCallback, ProgressCounter
from mmcore._types import Floats
from mmcore._validation import check_choice
from mmcore.datasets.records import AudioInput, FilePath, ImageInput, Probe, Sample
from mmcore.pca import PCA
from mmcore.recognizer import inputs
from mmcore.recognizer.background import Background
from mmcore.recognizer.classic import EigenfaceKnnScorer
from mmcore.recognizer.comparison import compare_sources
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.enrollment import (
    Enroller,
    EnrollmentLog,
    check_face_consistency,
    fit_classic_gallery,
)
from mmcore.recognizer.gallery import Gallery, Scorer
from mmcore.recognizer.inputs import CorpusInput, Record, SamplesInput, Source
from mmcore.recognizer.recipes import RECIPES, Recipe, resolve_recipe
from mmcore.recognizer.results import (
    FaceIdentification,
    FileCounts,
    Identification,
    Scores,
    SegmentIdentification,
    SubjectSummary,
)
from mmcore.recognizer.scorer import ProbeScorer
from mmcore.recognizer.sources import MODALITIES

_AudioArgument: TypeAlias = AudioInput | Sequence[AudioInput] | None
_ImageArgument: TypeAlias = ImageInput | Sequence[ImageInput] | None
_VideoArgument: TypeAlias = FilePath | Sequence[FilePath] | None
_BackgroundArgument: TypeAlias = CorpusInput | Background | None

# Held only while templates are merged. It is not an attribute, since a lock cannot be pickled.
_EDIT_LOCK = create_fork_safe_lock()


class Recognizer:
    """Identifies people by voice, by face or by both.

    Threads may share a recognizer, also while it is edited. A failed `fit` or edit changes nothing.

    Parameters
    ----------
    recipe : {"robust", "neural", "classic"}
        The robust recipe gives calibrated probabilities and rejects out-of-set subjects. The neural
        one does so with pretrained networks, which it downloads, and suits harder material. The
        classic one reproduces the course assignment: it is closed-set, and takes face crops.
    voice_encoder, face_encoder : callable, str or path, optional
        Replaces the recipe's encoder of that modality: a pretrained model's name, an ONNX file, or
        ``voice_encoder(samples, sample_rate)`` or ``face_encoder(image, face)``, which returns a
        vector. It is calibrated on the subjects that `fit` is given.

    Attributes
    ----------
    people_ : tuple of str
        The enrolled subjects' names, sorted. These are the columns of every score matrix.
    weight_ : float
        The voice's fraction of the two modalities' calibration slopes, at typical quality: 1 with
        voices alone and 0 with faces alone. The classic recipe learns none and uses 0.5.
    voice_, face_ : object or None
        The scorer of each modality that was enrolled.
    calibration_warning_ : str or None
        Set if the calibration had too little data, so that answers are cautious.
    enrollment_summary_ : dict of str to FileCounts
        Each subject's used and skipped files in the last `fit` or `add_subject`. It is not saved.
    """

    gallery_: Gallery
    config_: RecognizerConfig
    weight_: float
    calibration_warning_: str | None
    enrollment_summary_: dict[str, FileCounts]

    def __init__(
        self, recipe: str = "robust", *, voice_encoder: Any = None, face_encoder: Any = None
    ) -> None:
        check_choice(recipe, "recipe", RECIPES)
        self.recipe, self.voice_encoder, self.face_encoder = recipe, voice_encoder, face_encoder

    def __repr__(self) -> str:
        given = (
            f"{key}={value!r}" for key, value in self.get_params().items() if value is not None
        )
        return f"Recognizer({', '.join(given)})"

    def get_params(self) -> dict[str, Any]:
        """Return the constructor's arguments by name."""
        return {"recipe": self.recipe, **self._encoders}

    def fit(
        self,
        corpus: CorpusInput,
        background: _BackgroundArgument = None,
        *,
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Enroll the subjects of a corpus, in place of any earlier ones.

        Parameters
        ----------
        corpus : directory, Corpus or dict from names to lists of Sample
            A file with no speech or face, or a group photograph in which the subject is unclear,
            is skipped with a warning. An unreadable file is an error.
        background : directory, Corpus, dict, or a file of `train_background`, optional
            Other subjects, who are never named. By default the shipped background is used as it is.
        progress : callable, optional
            Called with the number of completed steps and their total.

        Returns
        -------
        self
        """
        if not (records := inputs.list_records(corpus, "corpus")):
            raise ValueError("corpus has no subjects to enroll")
        self._fit_records(records, background, progress)
        return self

    def train_background(
        self, *corpora: CorpusInput, progress: ProgressCallback | None = None
    ) -> Background:
        """Return a background for `fit` or `save`, adapted to corpora of other subjects.

        Each corpus stands for one device or setting. The recognizer is not changed.
        """
        recipe = self._resolve_recipe("train a background")
        records = [inputs.list_records(corpus, "corpus") for corpus in corpora]
        if not any(records):
            raise ValueError("a background requires a corpus with subjects")
        return recipe.train_background(records, [], progress)[0]

    def add_subject(
        self, name: str, samples: SamplesInput, *, progress: ProgressCallback | None = None
    ) -> Self:
        """Enroll a new subject, or add samples to an enrolled one. No earlier file is needed.

        Parameters
        ----------
        name : str
        samples : Sample, path or a list of these
            A path is a directory, or a file whose suffix gives its kind of media. Files are
            skipped as in `fit`, and also if they are already enrolled for this subject.
        progress : callable, optional

        Returns
        -------
        self
        """
        self._check_calibrated("be edited")
        is_fitted = hasattr(self, "gallery_")
        name = inputs.resolve_new_name(name, self.people_ if is_fitted else ())
        records = inputs.list_subject_records(name, samples)
        if not is_fitted:
            self._fit_records(records, None, progress)
            return self
        log, previous_warning = EnrollmentLog(), self.calibration_warning_
        records = log.skip_repeated_files(records, self.gallery_.files)
        missing = self._create_missing_background([record.source for record in records], records)
        enroller = Enroller(self.gallery_.add_backgrounds(missing), self.config_)
        embeddings = enroller.embed_records(records, ProgressCounter(progress, len(records)))
        with _EDIT_LOCK:
            enroller = Enroller(self.gallery_.add_backgrounds(missing), self.config_)
            self._set_gallery(enroller.add_embeddings(records, embeddings, log, is_added=True))
            self.enrollment_summary_ = log.summarize_files()
        if (missing.voice or missing.face) and self.calibration_warning_ != previous_warning:
            warnings.warn(str(self.calibration_warning_), stacklevel=2)
        return self

    def remove_subject(self, name: str) -> Self:
        """Remove a subject's name and templates. The last subject may be removed too."""
        self._check_calibrated("be edited")
        with _EDIT_LOCK:
            name = self._find_subject(name)
            self._set_gallery(self.gallery_.remove_subject(name))
            self.enrollment_summary_ = {}
        return self

    def describe_subjects(self) -> dict[str, SubjectSummary]:
        """Return each subject's stored numbers of voice samples, face samples and sessions."""
        self._check_fitted()
        return self.gallery_.describe_subjects()

    def score(
        self, trials: Sequence[Sample | Probe], *, progress: ProgressCallback | None = None
    ) -> Scores:
        """Score probes against every subject, on all cores, reading each distinct file once.

        Parameters
        ----------
        trials : sequence of Sample, or a corpus's probes
        progress : callable, optional
            Called with the number of completed files and their total.

        Returns
        -------
        Scores
        """
        return self._create_scorer().score_probes(list(map(inputs.list_sources, trials)), progress)

    def identify(
        self,
        audio: _AudioArgument = None,
        image: _ImageArgument = None,
        video: _VideoArgument = None,
        *,
        stranger_prior: float = 0.5,
    ) -> Identification:
        """Identify the one subject of some recordings, images and videos.

        Parameters
        ----------
        audio : path, (samples, rate) or a list of these, optional
        image : path, array-like or a list of these, optional
            See `Sample` for the arrays' shapes. Of several faces, a much larger or more central one
            is identified. Otherwise the result is a conflict: use `identify_faces`.
        video : path or a list of paths, optional
        stranger_prior : float
            The prior probability that the subject is not enrolled. With 0, the top-ranked subject
            is named unless there is a conflict.

        Returns
        -------
        Identification
        """
        scores = self._create_scorer().score_probe(inputs.list_probe_sources(audio, image, video))
        return scores.identifications(stranger_prior=stranger_prior)[0]

    def identify_faces(
        self, image: ImageInput, *, stranger_prior: float = 0.5
    ) -> list[FaceIdentification]:
        """Identify each face of a photograph, largest first. Each result also has its `box`."""
        return self._create_scorer().identify_faces(image, stranger_prior)

    def identify_segments(
        self, audio: AudioInput, *, stranger_prior: float = 0.5
    ) -> list[SegmentIdentification]:
        """Say who speaks when in a recording or a video, including speakers who are not enrolled.

        Each result is one turn, with its `start` and `end` in seconds and its `speaker_index`.
        """
        self._check_calibrated("segment a recording")
        return self._create_scorer().identify_segments(audio, stranger_prior)

    def verify(
        self,
        name: str,
        audio: _AudioArgument = None,
        image: _ImageArgument = None,
        video: _VideoArgument = None,
    ) -> float:
        """Score the claim that a probe, given as in `identify`, is of the subject `name`.

        Returns
        -------
        float
            The natural log of the likelihood ratio of that subject to an out-of-set one. Above 0,
            the evidence favors the claim; above 4.6, it does so by 100 to 1. For a conflict it is
            never above 0.
        """
        name = self._find_subject(name)
        self._check_calibrated("verify")
        sources = inputs.list_probe_sources(audio, image, video)
        scores = self._create_scorer().score_probe(sources)
        llrs = scores.llr
        assert llrs is not None
        if np.isnan(llrs).any():
            missing = compress(("no speech", "no face"), (scores.no_speech[0], scores.no_face[0]))
            labels = ", ".join(source.label for source in sources)
            raise ValueError(f"{labels}: the probe holds {' and '.join(missing)}")
        return float(llrs[0, scores.people.index(name)])

    def compare(
        self,
        enrollments: Sequence[SamplesInput],
        tests: Sequence[SamplesInput],
        index_pairs: ArrayLike,
        *,
        background: _BackgroundArgument = None,
        progress: ProgressCallback | None = None,
    ) -> Floats:
        """Score a trial list, reading each distinct file once. No subject need be enrolled.

        Parameters
        ----------
        enrollments, tests : sequence
            Each item is a `Sample`, a path, or a list of these of one subject.
        index_pairs : array-like of int, of shape (n_trials, 2)
            The index in `enrollments` and the index in `tests` of each trial.
        background : as in `fit`, optional
            The default is this recognizer's, or the shipped one before `fit`.
        progress : callable, optional

        Returns
        -------
        ndarray of shape (n_trials,)
            Natural-log likelihood ratios. NaN where the two sides share no usable modality.
        """
        recipe = self._resolve_recipe("compare samples")
        sides = [list(map(inputs.list_sources, side)) for side in (enrollments, tests)]
        config = getattr(self, "config_", RecognizerConfig())
        sources = [source for side in sides for item in side for source in item]
        if background is not None or not hasattr(self, "gallery_"):
            trained, _ = recipe.prepare_background(background, [], None, sources)
            gallery = Gallery.from_background(trained)
        else:
            gallery = self.gallery_.add_backgrounds(self._create_missing_background(sources))
        for modality in MODALITIES:
            scorer = gallery.get_template_scorer(modality)
            if scorer and scorer.background.warning:
                warnings.warn(f"{modality}: {scorer.background.warning}", stacklevel=2)
        return compare_sources(gallery, config, sides[0], sides[1], index_pairs, progress)

    @property
    def people_(self) -> tuple[str, ...]:
        """The enrolled subjects' names, sorted."""
        return self.gallery_.subjects

    @property
    def voice_(self) -> Scorer | None:
        """The scorer of the enrolled voices, or None if there are none."""
        return self.gallery_.get_first_scorer("voice")

    @property
    def face_(self) -> Scorer | None:
        """The scorer of the enrolled faces, or None if there are none."""
        return self.gallery_.get_first_scorer("face")

    @property
    def pca_(self) -> PCA | None:
        """The PCA of the training images' pixels, or None if the recipe uses no eigenfaces."""
        return self.face_.pca if isinstance(self.face_, EigenfaceKnnScorer) else None

    def eigenfaces(self) -> Floats | None:
        """Return the components of `pca_` as images, (n_components, height, width), or None."""
        return (
            self.face_.subspace.eigenfaces if isinstance(self.face_, EigenfaceKnnScorer) else None
        )

    @property
    def _encoders(self) -> dict[str, Any]:
        return {"voice_encoder": self.voice_encoder, "face_encoder": self.face_encoder}

    @property
    def _open_encoder_arguments(self) -> list[str]:
        """The encoder arguments that no background has fixed yet, so that `load` takes any."""
        modalities = MODALITIES if self.gallery_.is_calibrated else ()
        return [f"{m}_encoder" for m in modalities if not self.gallery_.get_template_scorer(m)]

    def _check_fitted(self) -> None:
        if not hasattr(self, "gallery_"):
            raise NotFittedError("This Recognizer is not fitted yet: call fit first")

    def _check_calibrated(self, action: str) -> None:
        if RECIPES[self.recipe] is None:
            raise ValueError(
                f"the {self.recipe} recipe is trained on all subjects together and is not "
                f"calibrated, so it cannot {action}"
            )

    def _resolve_recipe(self, action: str) -> Recipe:
        self._check_calibrated(action)
        recipe = resolve_recipe(self.recipe, **self._encoders)
        assert recipe
        return recipe

    def _create_missing_background(
        self, sources: Sequence[Source], records: Sequence[Record] = ()
    ) -> Background:
        """Return the backgrounds of lazy modalities that `sources` have and the gallery lacks."""
        present = [m for m in MODALITIES if self.gallery_.get_template_scorer(m)]
        missing = [m for m in MODALITIES if m not in present]
        if not any(source.has_modality(m) for source in sources for m in missing):
            return Background(None, None)
        records = [record for record in records if any(map(record.source.has_modality, missing))]
        recipe = self._resolve_recipe("load an encoder")
        starts: dict[str, Any] = dict.fromkeys(present, lambda: None)
        return replace(recipe, **starts).train_background([], records, None, sources)[0]

    def _create_scorer(self) -> ProbeScorer:
        self._check_fitted()
        return ProbeScorer(self.gallery_, self.config_, self.weight_)

    def _find_subject(self, name: str) -> str:
        self._check_fitted()
        if (enrolled := inputs.find_name(name, self.people_)) is None:
            raise ValueError(f"{name!r} is not enrolled")
        return enrolled

    def _set_gallery(self, gallery: Gallery) -> None:
        self.weight_ = gallery.compute_voice_weight()
        self.calibration_warning_ = gallery.describe_calibration()
        self.gallery_ = gallery

    def _fit_records(
        self,
        records: list[Record],
        background: _BackgroundArgument,
        progress: ProgressCallback | None,
    ) -> None:
        config, log = RecognizerConfig(), EnrollmentLog()
        if background is not None:
            self._check_calibrated("use a background")
        if (recipe := resolve_recipe(self.recipe, **self._encoders)) is None:
            gallery = fit_classic_gallery(
                records, config, log, ProgressCounter(progress, len(records))
            )
        else:
            trained, embeddings = recipe.prepare_background(background, records, progress)
            enroller = Enroller(Gallery.from_background(trained), config)
            gallery = enroller.add_embeddings(records, embeddings, log)
            check_face_consistency(gallery, records, embeddings)
        if warning := gallery.describe_calibration():
            warnings.warn(warning, stacklevel=3)
        with _EDIT_LOCK:
            self.config_, self.enrollment_summary_ = config, log.summarize_files()
            self._set_gallery(gallery)
