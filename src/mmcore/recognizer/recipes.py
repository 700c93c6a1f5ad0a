"""The recipes, and the backgrounds that a recognizer starts from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from mmcore._progress import ProgressCallback, ProgressCounter
from mmcore.backends.embedding import EmbeddingBackend
from mmcore.backends.pretrained.encoders import ExternalFaceEncoder, ExternalVoiceEncoder
from mmcore.backends.pretrained.source import EncoderArgument, EncoderSource, check_encoder_argument
from mmcore.backends.pretrained.yunet import YuNetDetector
from mmcore.datasets.records import FilePath
from mmcore.recognizer.background import Background, ModalityBackground
from mmcore.recognizer.config import RecognizerConfig
from mmcore.recognizer.enrollment import Enroller, SourceEmbeddings
from mmcore.recognizer.external_calibration import ExternalCalibrator
from mmcore.recognizer.gallery import Gallery
from mmcore.recognizer.inputs import CorpusInput, Record, Source, is_path, list_records
from mmcore.recognizer.shipped import load_shipped_background
from mmcore.recognizer.sources import MODALITIES, Modality, SourceReader
from mmcore.recognizer.training import ModalityCorpora, train_modality
from mmcore.serialization.models import load

# A calibrated background, or what the user's data must train or calibrate.
Start: TypeAlias = ModalityBackground | EmbeddingBackend | ExternalCalibrator


@dataclass(frozen=True)
class Recipe:
    """A calibrated recipe.

    Attributes
    ----------
    voice, face : callable
        Returns that modality's `Start`.
    lazy_modalities : tuple of str
        Those that have no background until there are files of them, since theirs loads a network.
    detector : YuNetDetector or None
        Finds the faces for a user's encoder. None stands for the default detector.
    """

    voice: Callable[[], Start]
    face: Callable[[], Start]
    lazy_modalities: tuple[Modality, ...] = ()
    detector: YuNetDetector | None = None

    def load_background(self) -> Background:
        """Return the shipped backgrounds, with None for a modality that has none or is lazy."""
        starts = self._load_starts([]).values()
        return Background(*(s if isinstance(s, ModalityBackground) else None for s in starts))

    def replace_encoder(self, modality: Modality, encoder: EncoderArgument) -> "Recipe":
        """Return this recipe with a pretrained model, an ONNX file or a callable as an encoder."""
        starts: dict[str, Any] = {
            modality: partial(_create_start, modality, encoder, self.detector)
        }
        return replace(self, lazy_modalities=(*self.lazy_modalities, modality), **starts)

    def prepare_background(
        self,
        background: CorpusInput | Background | None,
        enrolled: Sequence[Record],
        progress: ProgressCallback | None,
        probes: Iterable[Source] = (),
    ) -> tuple[Background, list[SourceEmbeddings]]:
        """Resolve `Recognizer.fit`'s argument, and return the result of `train_background`."""
        recipe, others = self, []
        if is_path(background) and not Path(background).is_dir():
            recipe = self._replace_starts(load(background, check_encoders=False), background)
        elif isinstance(background, Background):
            recipe = self._replace_starts(background, "background")
        elif background is not None:
            others = list_records(background, "background")
            if overlap := {r.subject for r in others} & {r.subject for r in enrolled}:
                raise ValueError(f"background must hold other subjects, but holds {min(overlap)}")
        return recipe.train_background([others], enrolled, progress, probes)

    def train_background(
        self,
        corpora: Sequence[Sequence[Record]],
        enrolled: Sequence[Record],
        progress: ProgressCallback | None,
        probes: Iterable[Source] = (),
    ) -> tuple[Background, list[SourceEmbeddings]]:
        """Return the background that `corpora` give, and the embeddings of `enrolled` under it.

        An encoder with no shipped calibration also learns from the `enrolled` subjects. A lazy
        modality has a background only if one of the records or of the `probes` has that modality.
        """
        config, others = RecognizerConfig(), [record for corpus in corpora for record in corpus]
        starts = self._load_starts([*probes, *(r.source for r in (*others, *enrolled))])
        calibrators = {m: s for m, s in starts.items() if isinstance(s, ExternalCalibrator)}
        parts = {m: item.create_provisional_background() for m, item in calibrators.items()}
        provisional = Gallery.from_background(Background(*map(parts.get, MODALITIES)))
        plans = _plan_training(starts, corpora, enrolled, config)
        step_count = sum(len(corpus) for plan in plans.values() for corpus in plan.corpora)
        counter = ProgressCounter(progress, step_count + len(enrolled) + len(others) * bool(parts))
        trained = {modality: train_modality(plan, counter) for modality, plan in plans.items()}
        trained |= parts
        gallery = Gallery.from_background(Background(*map(trained.get, MODALITIES)))
        embeddings = Enroller(gallery, config).embed_records(enrolled, counter)
        embedded = [list(zip(enrolled, embeddings, strict=True))]
        for corpus in corpora if calibrators else ():
            items = Enroller(provisional, config).embed_sources([r.source for r in corpus], counter)
            embedded.append(list(zip(corpus, items, strict=True)))
        for modality, calibrator in calibrators.items():
            trained[modality] = part = calibrator.fit_background(embedded)
            if part is not None:
                embeddings = [calibrator.project_embeddings(part, item) for item in embeddings]
        return Background(*map(trained.get, MODALITIES)), embeddings

    def _load_starts(self, sources: Sequence[Source]) -> dict[Modality, Start | None]:
        return {
            modality: getattr(self, modality)()
            if modality not in self.lazy_modalities
            or any(s.has_modality(modality) for s in sources)
            else None
            for modality in MODALITIES
        }

    def _replace_starts(self, background: object, label: FilePath) -> "Recipe":
        """Return a recipe that starts from each modality that `background` has."""
        if not isinstance(background, Background):
            raise ValueError(f"{label}: expected a background, got a {type(background).__name__}")
        starts: dict[str, Any] = {}
        for modality in MODALITIES:
            if (part := getattr(background, modality)) is None:
                continue
            encoder, expected = part.backend.encoder, _get_encoder(getattr(self, modality)())
            source = getattr(expected, "source", None)
            if type(encoder) is not type(expected) or (
                source and not source.is_same(encoder.source)
            ):
                raise ValueError(
                    f"{label}: the background was trained for another recipe or {modality} encoder"
                )
            bound = _replace_source(part, source) if source else part
            starts[modality] = partial(lambda start: start, bound)
        lazy_modalities = tuple(m for m in self.lazy_modalities if m not in starts)
        return replace(self, lazy_modalities=lazy_modalities, **starts)


def _plan_training(
    starts: dict[Modality, Start | None],
    corpora: Sequence[Sequence[Record]],
    enrolled: Sequence[Record],
    config: RecognizerConfig,
) -> dict[Modality, ModalityCorpora]:
    """Return what `train_modality` takes, for each modality whose start it can train or adapt."""
    reader = SourceReader.from_encoders(config, *(s and _get_encoder(s) for s in starts.values()))
    loaders = reader.read_speech, reader.read_main_face
    plans = {}
    for (modality, start), load_media in zip(starts.items(), loaders, strict=True):
        if isinstance(start, ModalityBackground | EmbeddingBackend):
            used = corpora if isinstance(start, ModalityBackground) else [*corpora, enrolled]
            selected = [[r for r in corpus if r.source.has_modality(modality)] for corpus in used]
            plans[modality] = ModalityCorpora([c for c in selected if c], load_media, start)
    return plans


def _get_encoder(start: Start) -> Any:
    return (start.backend if isinstance(start, ModalityBackground) else start).encoder


def _replace_source(background: ModalityBackground, source: EncoderSource) -> ModalityBackground:
    encoder = replace(_get_encoder(background), source=source)
    return replace(background, backend=replace(background.backend, encoder=encoder))


def _create_start(
    modality: Modality, encoder: EncoderArgument, detector: YuNetDetector | None
) -> Start:
    """Return the shipped background if `encoder` is its network, or else what calibrates it."""
    source = EncoderSource.from_argument(encoder, modality)
    if modality == "face":
        return ExternalCalibrator(ExternalFaceEncoder(source, detector))
    if source.kind == "callable":
        return ExternalCalibrator(ExternalVoiceEncoder(source))
    shipped = load_shipped_background("neural", modality)
    if source.is_same(_get_encoder(shipped).source):
        return _replace_source(shipped, source)
    return ExternalCalibrator(ExternalVoiceEncoder(source, source.load_function().sample_rate))


_ROBUST = Recipe(
    partial(load_shipped_background, "robust", "voice"),
    partial(load_shipped_background, "robust", "face"),
)
_NEURAL = (
    replace(_ROBUST, detector=YuNetDetector())
    .replace_encoder("voice", "campplus")
    .replace_encoder("face", "sface")
)
# None stands for the classic recipe, which has no background and no calibration.
RECIPES: dict[str, Recipe | None] = {"robust": _ROBUST, "neural": _NEURAL, "classic": None}


def resolve_recipe(name: str, voice_encoder: Any, face_encoder: Any) -> Recipe | None:
    """Return the recipe `name`, with the user's encoders in place of its own."""
    recipe = RECIPES[name]
    for modality, encoder in zip(MODALITIES, (voice_encoder, face_encoder), strict=True):
        if encoder is not None:
            if recipe is None:
                raise ValueError(f"the {name} recipe takes no voice_encoder or face_encoder")
            check_encoder_argument(encoder, modality)
            recipe = recipe.replace_encoder(modality, encoder)
    return recipe
