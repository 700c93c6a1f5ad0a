from dataclasses import replace

import numpy as np
import pytest
from synthetic_embeddings import N_FEATURES, VectorEncoder, generate_corpus

from mmcore._progress import ProgressCounter
from mmcore.backends.embedding import EmbeddingBackend
from mmcore.fusion import posteriors
from mmcore.metrics import cllr
from mmcore.recognizer.training import ModalityCorpora, train_modality

BACKEND = EmbeddingBackend(VectorEncoder())


def train(corpora, start=BACKEND):
    return train_modality(ModalityCorpora(corpora, lambda source: source, start))


@pytest.fixture(scope="module")
def background():
    return train([generate_corpus(seed, 16, noise_std=2.0) for seed in range(3)])


def enroll_corpus(background, corpus):
    """Return the templates of session 0, and the embeddings of the others, each by subject."""
    embeddings = [background.represent_media(record.source) for record in corpus]
    starts = range(0, len(corpus), 6)
    templates = [background.enroll_subject(embeddings[start : start + 2]) for start in starts]
    return templates, [embeddings[start + 2 : start + 6] for start in starts]


def score_single_galleries(background, corpus):
    """Return the target and non-target LLRs of galleries of one subject."""
    templates, probes = enroll_corpus(background, corpus)
    flat_probes = [probe for group in probes for probe in group]
    galleries = [background.build_gallery([template]) for template in templates]
    llrs = np.hstack([background.compute_llrs(gallery, flat_probes) for gallery in galleries])
    is_target = np.repeat(np.eye(len(templates), dtype=bool), 4, axis=0)
    return llrs[is_target], llrs[~is_target]


def test_single_subject_galleries_are_calibrated_on_a_new_device(background):
    targets, nontargets = score_single_galleries(background, generate_corpus(7, 30, noise_std=2.0))
    assert np.mean(targets > 0) > 0.85
    assert np.mean(nontargets > np.log(4)) < 0.05
    actual = cllr(targets, nontargets)
    for scale, shift in (0.5, 0), (2, 0), (1, -2), (1, 2):
        assert actual < cllr(scale * targets + shift, scale * nontargets + shift)


def test_noisy_samples_give_weaker_evidence(background):
    clean, _ = score_single_galleries(background, generate_corpus(7, 20, noise_std=2.0))
    noisy, nontargets = score_single_galleries(background, generate_corpus(7, 20, noise_std=4.0))
    assert np.median(noisy) < 0.5 * np.median(clean)
    assert np.mean(nontargets > np.log(4)) < 0.05


def test_other_subjects_never_raise_the_odds_of_a_name(background):
    (template, *_), probes = enroll_corpus(background, generate_corpus(7, 8, noise_std=2.0))
    others, _ = enroll_corpus(background, generate_corpus(8, 12, noise_std=2.0))
    flat_probes = [probe for group in probes for probe in group]
    alone = background.compute_llrs(background.build_gallery([template]), flat_probes)[:, 0]
    for count in 1, 2, 12:
        gallery = background.build_gallery([template, *others[:count]])
        llrs = background.compute_llrs(gallery, flat_probes)[:, 0]
        assert (llrs - np.log(1 + count) <= alone + 1e-4).all()


def test_a_larger_gallery_absorbs_an_unusually_strong_device_offset(background):
    corpus = generate_corpus(7, 30, device_std=1.1, noise_std=2.0)
    _, nontargets = score_single_galleries(background, corpus)
    templates, probes = enroll_corpus(background, corpus)
    out_of_set = [probe for group in probes[15:] for probe in group]
    llrs = background.compute_llrs(background.build_gallery(templates[:15]), out_of_set)
    assert np.mean(llrs > 0) < 0.4 * np.mean(nontargets > 0)


def test_probabilities_are_not_capped(background):
    templates, probes = enroll_corpus(background, generate_corpus(7, 17, noise_std=1.0))
    llrs = background.compute_llrs(background.build_gallery(templates), [p[0] for p in probes])
    assert np.median(posteriors(llrs, stranger_prior=0.95).diagonal()) > 0.95


def test_adaptation_helps_its_device_and_leaves_others_alone(background):
    adapted = train([generate_corpus(20, 20, device_seed=7, device_std=1.1)], background)
    assert adapted.warning is None
    same_device = generate_corpus(7, 20, device_std=1.1, noise_std=2.0)
    costs = [cllr(*score_single_galleries(item, same_device)) for item in (background, adapted)]
    assert costs[1] < 0.5 * costs[0]
    other_device = generate_corpus(8, 20, noise_std=2.0)
    before, after = (
        score_single_galleries(item, other_device)[1] for item in (background, adapted)
    )
    assert np.mean(after > np.log(4)) < np.mean(before > np.log(4)) + 0.01


def test_adaptation_to_too_few_subjects_changes_nothing(background):
    adapted = train([generate_corpus(20, 3)], background)
    assert adapted.model is background.model
    assert "4 or more subjects" in adapted.warning


@pytest.mark.parametrize("subject_count", [2, 3, 5, 11])
def test_a_small_corpus_gives_a_ranking_but_no_confidence(subject_count):
    small = train([generate_corpus(0, subject_count)])
    assert "at least 12 subjects" in small.warning
    templates, probes = enroll_corpus(small, generate_corpus(7, 5))
    llrs = small.compute_llrs(small.build_gallery(templates), [group[0] for group in probes])
    assert (llrs.argmax(axis=1) == np.arange(5)).all()
    assert 2 * np.abs(llrs).max() < np.log(9)


def test_one_sample_per_subject_gives_no_confidence():
    assert "only 0 subjects" in train([generate_corpus(0, 20)[::6]]).warning


def test_one_subject_is_refused():
    with pytest.raises(ValueError, match="at least 2 subjects"):
        train([generate_corpus(0, 1)])


def test_unusable_records_are_skipped_and_counted_as_progress(background):
    corpus = generate_corpus(20, 4)
    corpus.append(corpus[0]._replace(source=(np.zeros(N_FEATURES), 1.0)))
    voice = ModalityCorpora([corpus], lambda source: source, background)
    steps = []
    trained = train_modality(voice, ProgressCounter(lambda *step: steps.append(step), 25))
    assert steps[-1] == (25, 25)
    assert len(trained.model.projection.domain_offsets) == 4
    assert train_modality(voice._replace(corpora=[[]])) is background


def test_comparison_equals_a_gallery_of_one(background):
    first, *others = (background.represent_media(r.source) for r in generate_corpus(7, 2))
    gallery = background.build_gallery([background.enroll_subject([first])])
    expected = background.compute_llrs(gallery, others)[:, 0]
    np.testing.assert_array_equal(background.compare_embeddings(first, others), expected)
    bounded = replace(background, calibrator=replace(background.calibrator, max_llr=1.0))
    assert (bounded.compare_embeddings(first, others).argsort() == expected.argsort()).all()
