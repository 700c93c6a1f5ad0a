import shutil

import numpy as np
import pytest
import soundfile
from PIL import Image
from synthetic_recipe import generate_samples

from mmcore import _parallel
from mmcore.datasets.corpus import Corpus, read_corpus
from mmcore.datasets.demo import write_demo_corpus
from mmcore.datasets.records import Sample
from mmcore.media.audio import read_audio
from mmcore.media.image import read_image
from mmcore.recognizer import inputs, recipes
from mmcore.recognizer.recognizer import Recognizer
from mmcore.serialization.models import edit_model, load, save

SILENCE = np.zeros(16_000), 16_000
RECIPES = ["robust", "classic"]


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus")
    write_demo_corpus(path)
    return path


@pytest.fixture(scope="module")
def training_samples(corpus_directory):
    """The training samples of each subject."""
    samples = {}
    for probe in read_corpus(corpus_directory / "train").probes:
        samples.setdefault(probe.subject, []).append(
            Sample(probe.audio, probe.image, probe.session)
        )
    return samples


@pytest.fixture(scope="module")
def probes(corpus_directory):
    return read_corpus(corpus_directory / "test").probes


@pytest.fixture(scope="module")
def robust(training_samples):
    return Recognizer().fit(dict(list(training_samples.items())[:8]))


@pytest.fixture(scope="module")
def classic(training_samples):
    return Recognizer("classic").fit(select_samples(training_samples))


@pytest.fixture(params=RECIPES)
def recognizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def first_sample(training_samples):
    """The name of the first subject, and one of their training samples."""
    name = next(iter(training_samples))
    return name, training_samples[name][0]


def select_samples(training_samples, n_subjects=3, n_files=2, **changes):
    selected = list(training_samples.items())[:n_subjects]
    return {name: [s._replace(**changes) for s in files[:n_files]] for name, files in selected}


def test_open_set_identification_accuracy_on_real_faces(data):
    train = read_corpus(data / "faces/train")
    enrolled = train.subjects[1::2]
    recognizer = Recognizer().fit(
        Corpus((), tuple(e for e in train.images if e.subject in enrolled))
    )
    probes = read_corpus(data / "faces/test").probes
    results = recognizer.score(probes).identifications()
    pairs = [(result.name, probe.subject) for result, probe in zip(results, probes, strict=True)]
    assert np.mean([name == subject for name, subject in pairs if subject in enrolled]) >= 0.85
    assert np.mean([name is None for name, subject in pairs if subject not in enrolled]) >= 0.85


def test_name_requires_a_posterior_of_80_percent(robust, probes):
    scores = robust.score(probes[::3])
    results = scores.identifications()
    assert len({result.name for result in results}) > 1
    for result, conflict_probability in zip(results, scores.conflict_probability, strict=True):
        probabilities = [probability for _, probability in result.ranking]
        assert probabilities == sorted(probabilities, reverse=True)
        assert (result.name is not None) == (probabilities[0] >= 0.8)
        if not result.conflict:
            out_of_set = (1 - sum(probabilities)) * (1 - conflict_probability)
            assert result.probability == pytest.approx(
                probabilities[0] if result.name else out_of_set
            )


def test_zero_stranger_prior_is_closed_set(robust, probes):
    result = robust.identify(probes[-1].audio, probes[-1].image, stranger_prior=0)
    assert result.name in robust.people_
    assert sum(dict(result.ranking).values()) == pytest.approx(1)


def test_verification_sums_the_llrs_of_both_modalities(family):
    audio, image, _ = generate_samples(0)[0]
    fused_llr = family.verify("a", audio, image)
    assert fused_llr == pytest.approx(family.verify("a", audio) + family.verify("a", image=image))
    assert fused_llr > 0 > family.verify("b", audio, image)


def test_fusion_weight_interpolates_between_modalities(robust, probes):
    scores = robust.score(probes[::5])
    assert 0 < robust.weight_ < 1
    fused = scores.fused(robust.weight_)
    np.testing.assert_allclose(fused, scores.audio + scores.image)
    np.testing.assert_allclose(fused[~scores.conflict], scores.llr[~scores.conflict])
    np.testing.assert_array_equal(scores.fused(1).argsort(), scores.audio.argsort())
    np.testing.assert_array_equal(scores.fused(0).argsort(), scores.image.argsort())


def test_noise_shrinks_voice_llrs(robust, probes):
    rng = np.random.default_rng(0)
    clips = [read_audio(probe.audio) for probe in probes[:64:4]]
    noisy = [(x + rng.normal(0, 1.5 * x.std(), len(x)), rate) for x, rate in clips]
    # A gallery of synthetic voices flattens all LLRs, so each pair is compared without one.
    enrollments = [Sample(probe.audio) for probe in probes[1:64:4]]
    pairs = [(j, i) for i in range(len(clips)) for j in range(len(enrollments))]
    clean, degraded = (
        np.reshape(robust.compare(enrollments, [*map(Sample, c)], pairs), (len(clips), -1))
        for c in (clips, noisy)
    )
    assert np.nanmean(np.ptp(degraded, axis=1)) < 0.7 * np.mean(np.ptp(clean, axis=1))


def test_each_distinct_file_is_read_once(recognizer, probes, monkeypatch):
    reads, steps = [], []
    monkeypatch.setattr(
        inputs, "read_recording", lambda path, **kw: reads.append(path) or read_audio(path, **kw)
    )
    combinations = [Sample(a.audio, b.image) for a in probes[:3] for b in probes[:2]]
    scores = recognizer.score(combinations, progress=lambda *step: steps.append(step))
    assert sorted(reads) == [probe.audio for probe in probes[:3]]
    assert steps == [(completed, 5) for completed in range(1, 6)]
    np.testing.assert_allclose(scores.audio[3], recognizer.score(probes[1:2]).audio[0], atol=1e-3)


def test_arrays_and_files_give_equal_scores(recognizer, first_sample):
    _, (audio, image, _) = first_sample
    integers, rate = soundfile.read(audio, dtype="int16")
    arguments = [
        Sample(audio, image),
        Sample(read_audio(audio), read_image(image)),
        Sample((np.c_[integers, integers], rate), np.asarray(Image.open(image).convert("RGB"))),
    ]
    fused = recognizer.score(arguments).fused(0.5)
    np.testing.assert_allclose(fused, fused[[0, 0, 0]], atol=1e-3)


@pytest.mark.parametrize("clip", [SILENCE, (np.ones(10), 16_000)])
def test_no_speech_is_flagged_and_not_named(recognizer, first_sample, clip):
    single = recognizer.identify(clip)
    assert (single.name, single.no_speech, single.ranking) == (None, True, ())
    with_face = recognizer.identify(clip, first_sample[1].image)
    assert with_face.no_speech
    assert with_face.ranking == recognizer.identify(image=first_sample[1].image).ranking


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "audio, image or video is required"),
        ({"audio": np.zeros(100)}, r"\(samples, rate\)"),
        ({"audio": (np.zeros(100), 0)}, "rate"),
        ({"audio": (np.zeros((2, 100)), 8000)}, "n_channels"),
        ({"audio": (np.full(100, np.nan), 8000)}, "NaN"),
        ({"audio": SILENCE}, "no speech"),
        ({"audio": [np.zeros(100), np.zeros(100)]}, r"\(samples, rate\)"),
        ({"image": [np.eye(9), None]}, r"image\[1\] is None"),
        ({"image": np.zeros(9)}, "height, width"),
        ({"image": np.full((9, 9), np.nan)}, "NaN"),
        ({"image": 255 * np.eye(9)}, "from 0 to 1"),
        ({"image": np.zeros((9, 9))}, "no face"),
        ({"video": np.zeros((9, 9))}, "video must be a path"),
    ],
)
def test_invalid_probe_error_names_the_cause(robust, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        robust.verify(robust.people_[0], **arguments)


def test_invalid_call_error_names_the_cause(robust, classic, training_samples, first_sample):
    name, sample = first_sample
    for call, cause in [
        (lambda: Recognizer("best"), "recipe"),
        (lambda: Recognizer().identify(sample.audio), "not fitted"),
        (lambda: Recognizer().fit({}), "no subjects"),
        (lambda: Recognizer().fit({name: []}), f"{name} has no"),
        (lambda: Recognizer().fit({name: [sample.audio]}), "lists of Sample"),
        (
            lambda: Recognizer().fit(select_samples(training_samples), background=training_samples),
            f"holds {name}",
        ),
        (
            lambda: Recognizer("classic").fit(select_samples(training_samples), background={}),
            "classic",
        ),
        (lambda: robust.verify("Nobody", sample.audio), "'Nobody' is not enrolled"),
        (lambda: classic.verify(name, sample.audio), "not calibrated"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.parametrize("recipe", RECIPES)
def test_fit_on_arrays_equals_fit_on_files(recipe, training_samples, probes):
    files, steps = select_samples(training_samples), []
    arrays = {
        name: [Sample(read_audio(s.audio), read_image(s.image), s.sitting) for s in arguments]
        for name, arguments in files.items()
    }
    actual = Recognizer(recipe).fit(arrays, progress=lambda *step: steps.append(step))
    expected = Recognizer(recipe).fit(files).score(probes[:2]).fused(0.5)
    np.testing.assert_allclose(actual.score(probes[:2]).fused(0.5), expected)
    completed, totals = zip(*steps, strict=True)
    assert list(completed) == sorted(set(completed))
    assert set(totals) == {completed[-1]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("n_subjects", "n_files"), [(1, 1), (2, 2), (3, 1)])
def test_small_gallery_needs_no_background(training_samples, first_sample, n_subjects, n_files):
    recognizer = Recognizer().fit(select_samples(training_samples, n_subjects, n_files))
    assert recognizer.calibration_warning_ is None
    assert recognizer.identify(first_sample[1].audio, first_sample[1].image).name == first_sample[0]


@pytest.mark.filterwarnings("error")
def test_background_corpus_equals_its_saved_background(training_samples, probes, tmp_path):
    background = select_samples(training_samples, 8, 2, audio=None)
    single = {"Amber": background.pop("Amber")}
    save(Recognizer().train_background(background), tmp_path / "background")
    shipped, adapted, loaded = (
        Recognizer().fit(single, argument).score(probes[:9]).llr
        for argument in (None, background, tmp_path / "background")
    )
    np.testing.assert_array_equal(loaded, adapted)
    assert not np.allclose(adapted, shipped)


def test_background_file_of_another_kind_is_rejected(classic, training_samples, tmp_path):
    save(classic, tmp_path / "model")
    with pytest.raises(ValueError, match="model: expected a background, got a Recognizer"):
        Recognizer().fit(training_samples, tmp_path / "model")
    with pytest.raises(FileNotFoundError, match="absent"):
        Recognizer().fit(training_samples, tmp_path / "absent")


def test_results_do_not_depend_on_the_thread_count(training_samples, probes, monkeypatch):
    results = []
    for thread_count in 1, 3:
        monkeypatch.setattr(_parallel, "get_thread_count", lambda count=thread_count: count)
        results.append(Recognizer().fit(select_samples(training_samples)).score(probes[:4]).llr)
    np.testing.assert_array_equal(*results)


def test_saved_model_does_not_depend_on_the_shipped_background(
    robust, probes, tmp_path, monkeypatch
):
    save(robust, tmp_path / "model")
    monkeypatch.setitem(recipes.RECIPES, "robust", recipes.Recipe(None, None))
    loaded = load(tmp_path / "model").add_subject("new", probes[-1]).remove_subject("new")
    np.testing.assert_array_equal(loaded.score(probes[:2]).llr, robust.score(probes[:2]).llr)


def test_removed_subject_leaves_no_trace_in_the_file(training_samples, tmp_path):
    samples = select_samples(training_samples)
    save(Recognizer().fit(samples), tmp_path / "edited")
    with edit_model(tmp_path / "edited") as model:
        model.remove_subject("Birch")
    del samples["Birch"]
    save(Recognizer().fit(samples), tmp_path / "expected")
    assert (tmp_path / "edited").read_bytes() == (tmp_path / "expected").read_bytes()
    with edit_model(tmp_path / "edited") as model:
        model.remove_subject("Amber").remove_subject("Cedar")
    assert load(tmp_path / "edited").people_ == ()


def test_load_refuses_an_encoder_that_the_model_does_not_use(robust, tmp_path):
    save(robust, tmp_path / "model")
    with pytest.raises(ValueError, match="not made with a face_encoder"):
        load(tmp_path / "model", face_encoder=np.ravel)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("missing", "weight"), [("audio", 0), ("image", 1)])
def test_single_modality_corpus(recipe, training_samples, first_sample, missing, weight):
    recognizer = Recognizer(recipe).fit(select_samples(training_samples, **{missing: None}))
    assert recognizer.weight_ == weight
    assert (
        recognizer.identify(first_sample[1].audio, first_sample[1].image).ranking[0][0]
        == first_sample[0]
    )
    with pytest.raises(ValueError, match="were enrolled"):
        recognizer.identify(**{missing: getattr(first_sample[1], missing)})


def test_subject_without_a_modality_has_zero_llr_in_it(family):
    audio, image, _ = generate_samples(3)[0]
    with pytest.warns(UserWarning, match="d: skipped, because it holds no speech"):
        family.add_subject("d", Sample(SILENCE, image))
    assert family.verify("d", audio) == 0
    assert family.identify(audio, image).name == "d"


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("recipe", RECIPES)
def test_subject_without_usable_media_is_rejected(recipe, training_samples):
    with pytest.raises(ValueError, match="Zed has no recording with speech"):
        Recognizer(recipe).fit(select_samples(training_samples) | {"Zed": [Sample(SILENCE)]})


def test_failed_fit_names_the_file_and_keeps_the_model(training_samples, first_sample, tmp_path):
    recognizer = Recognizer().fit(select_samples(training_samples, audio=None))
    before = recognizer.identify(image=first_sample[1].image)
    shutil.copy(first_sample[1].image, tmp_path / "a1.png")
    (tmp_path / "b1.png").touch()
    with pytest.raises(ValueError, match=r"b1\.png"):
        recognizer.fit(tmp_path)
    assert recognizer.identify(image=first_sample[1].image) == before


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_tied_knn_vote_selects_the_nearest_image(names):
    images = np.random.default_rng(0).random((2, 8, 8))
    arguments = {name: [Sample(image=image)] for name, image in zip(names, images, strict=True)}
    result = Recognizer("classic").fit(arguments).identify(image=images[0])
    assert (result.name, result.probability) == (names[0], pytest.approx(0.5))


def test_classic_recipe_reproduces_the_course_accuracy(data):
    recognizer = Recognizer("classic").fit(data / "course/train")
    probes = read_corpus(data / "course/test").probes
    truth = [recognizer.people_.index(probe.subject) for probe in probes]
    scores = recognizer.score(probes)
    assert recognizer.eigenfaces().shape == (21, 90, 70)
    faces = (scores.image.argmax(axis=1) == truth).reshape(4, 100).mean(axis=1)
    assert faces.tolist() == [0.9, 0.7, 0.2, 0.9]
    assert np.mean(scores.audio.argmax(axis=1) == truth) >= 0.925
    assert not np.isnan([scores.fused(weight) for weight in np.linspace(0, 1, 11)]).any()


def test_save_and_load_preserve_decisions(recognizer, probes, tmp_path):
    save(recognizer, tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert (loaded.recipe, loaded.weight_) == (recognizer.recipe, recognizer.weight_)
    expected = recognizer.score(probes[::20]).identifications()
    assert loaded.score(probes[::20]).identifications() == expected


def test_lists_of_arrays_and_mixed_lists_equal_lists_of_paths(recognizer, probes):
    recordings = [probe.audio for probe in probes[:2]]
    images = [probe.image for probe in probes[:2]]
    waveforms, pixels = [read_audio(p) for p in recordings], [read_image(p) for p in images]
    expected = recognizer.identify(recordings, images)
    assert expected != recognizer.identify(recordings[0], images[0])
    for audio, image in [
        (waveforms, pixels),
        (tuple(waveforms), tuple(pixels)),
        ([recordings[0], waveforms[1]], [pixels[0], images[1]]),
        ([list(waveform) for waveform in waveforms], [array.tolist() for array in pixels]),
    ]:
        assert recognizer.identify(audio, image) == expected


def test_nested_lists_of_numbers_are_one_source(robust, probes):
    (samples, rate), gray = read_audio(probes[0].audio), read_image(probes[0].image)
    rgb = np.dstack([gray] * 3)
    assert robust.identify([samples.tolist(), rate]) == robust.identify([(samples, rate)])
    for pixels in gray, rgb:
        expected = robust.identify(image=pixels)
        for image in pixels.tolist(), list(pixels), [pixels]:
            assert robust.identify(image=image) == expected
