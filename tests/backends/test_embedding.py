import numpy as np
import pytest
from scipy.spatial.distance import cdist
from synthetic_embeddings import N_FEATURES, VectorEncoder, generate_corpus

from mmcore.backends.embedding import EmbeddingBackend, EmbeddingModel
from mmcore.backends.templates import TemplateGallery, pool_embeddings
from mmcore.scoring.projection import EmbeddingProjection, normalize_vectors, train_nuisance_basis

BACKEND = EmbeddingBackend(VectorEncoder())
IDENTITY = EmbeddingModel(None, EmbeddingProjection.create_identity(N_FEATURES))
VECTORS = np.random.default_rng(0).standard_normal((8, N_FEATURES))
UNIT_VECTORS = normalize_vectors(VECTORS)


def embed(vectors, noise_std=1.0):
    return BACKEND.compute_representation(IDENTITY, (vectors, noise_std))


def score(enrollment, probes):
    templates = [BACKEND.enroll_subject(IDENTITY, [embed(vector)]) for vector in enrollment]
    return BACKEND.score_probes(IDENTITY, BACKEND.build_gallery(IDENTITY, templates), probes)


def test_scores_are_cosines_within_the_quantization_error():
    scores = score(VECTORS, [embed(3 * vector) for vector in VECTORS])
    np.testing.assert_allclose(scores, UNIT_VECTORS @ UNIT_VECTORS.T, atol=3e-3)


def test_views_are_maximized_and_parts_are_averaged():
    cosines = UNIT_VECTORS[:3] @ UNIT_VECTORS.T
    pooled = pool_embeddings([embed(vector) for vector in VECTORS[:3]])
    scores = score(VECTORS, [embed(VECTORS[:3]), embed(VECTORS[:3, None]), pooled])
    expected = [cosines.max(axis=0), cosines.mean(axis=0), cosines.mean(axis=0)]
    np.testing.assert_allclose(scores, expected, atol=3e-3)


def test_extending_a_template_equals_enrolling_at_once():
    embeddings = [embed(vector, 1.0 + index) for index, vector in enumerate(VECTORS)]
    sessions = ["a", "a", None, "b", "a", "c\udcff", None, "b"]
    expected = BACKEND.enroll_subject(IDENTITY, embeddings, sessions)
    template = None
    for embedding, session in zip(embeddings, sessions, strict=True):
        template = BACKEND.enroll_subject(IDENTITY, [embedding], [session], template)
    assert (template.sample_count, template.session_count) == (8, 4)
    np.testing.assert_array_equal(template.session_hashes, expected.session_hashes)
    np.testing.assert_allclose(template.quality, expected.quality)
    np.testing.assert_allclose(template.step * template.codes, UNIT_VECTORS.mean(axis=0), atol=2e-3)


def test_a_gallery_returns_its_templates_and_their_cross_scores():
    vectors = np.random.default_rng(1).normal(0.5, 1, (1400, N_FEATURES))  # More than one block.
    templates = [
        BACKEND.enroll_subject(IDENTITY, [embed(vector)] * 2, ["a", "ab"[index % 2]])
        for index, vector in enumerate(vectors)
    ]
    gallery = TemplateGallery.from_templates(templates)
    for actual, expected in zip(gallery.list_templates()[:5], templates, strict=False):
        np.testing.assert_equal(vars(actual), vars(expected))
    cosines = normalize_vectors(vectors) @ normalize_vectors(vectors).T
    np.testing.assert_allclose(gallery.mean_cross_scores, (cosines.sum(1) - 1) / 1399, atol=2e-3)


def test_an_empty_enrollment_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        BACKEND.enroll_subject(IDENTITY, [])


def test_projection_removes_and_recognizes_training_domains():
    def list_vectors(corpus):
        return normalize_vectors(np.array([record.source[0] for record in corpus], np.float32))

    vectors = list_vectors([record for seed in range(3) for record in generate_corpus(seed, 40)])
    labels = np.arange(len(vectors)) // 6
    projection = EmbeddingProjection.fit(vectors, labels, labels // 40, 8)
    known = list_vectors(generate_corpus(9, 30, device_seed=0)[::6])
    unknown = list_vectors(generate_corpus(9, 30)[::6])
    pairs = np.triu_indices(30, 1)
    projected = projection.project_vectors(known)
    assert (projected @ projected.T)[pairs].mean() < 0.02 < 0.1 < (known @ known.T)[pairs].mean()
    matches = [np.mean([*map(projection.measure_domain_match, x)]) for x in (known, unknown)]
    assert matches[1] < 0.3 < 0.6 < matches[0]


def test_score_scales_match_the_standard_deviations_of_cohort_scores():
    rng = np.random.default_rng(0)
    stds = np.append([6.0, 4.0], np.ones(N_FEATURES - 2))
    cohort = normalize_vectors(stds * rng.standard_normal((3000, N_FEATURES))).astype(np.float32)
    projection = EmbeddingProjection.fit(cohort, np.arange(3000), np.zeros(3000, int), 2)
    probes = np.vstack([np.eye(3, N_FEATURES), cohort[:5]])
    explicit = (probes @ projection.project_vectors(cohort).T).std(axis=1)
    ratios = explicit * projection.compute_score_scales(probes) ** 2
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.06)


def test_projection_of_three_subjects_stores_nothing_of_them():
    projection = EmbeddingProjection.fit(UNIT_VECTORS[:3], np.arange(3), np.zeros(3, int), 8)
    assert not any(np.any(values) for values in vars(projection).values())


def test_nuisance_basis_spans_the_mean_and_the_main_variation_of_differences():
    rng = np.random.default_rng(0)
    differences = rng.normal(0, 0.1, (300, N_FEATURES))
    differences[:, 0] += 1
    differences[:, 1] *= 10
    basis = train_nuisance_basis(differences, 2)
    np.testing.assert_allclose(np.linalg.norm(basis[:, :2], axis=0), 1, atol=0.02)
    assert train_nuisance_basis(differences[:3], 2) is None


def test_weighted_cosines_match_scipy():
    templates = [BACKEND.enroll_subject(IDENTITY, [embed(vector)]) for vector in VECTORS]
    weights = np.random.default_rng(1).uniform(0, 5, VECTORS.shape).astype(np.float32)
    gallery = TemplateGallery.from_templates(templates)
    actual = gallery.compute_weighted_cosines(UNIT_VECTORS.astype(np.float32), weights)
    expected = [
        1 - cdist([vector], VECTORS, "cosine", w=row)[0]
        for vector, row in zip(VECTORS, weights, strict=True)
    ]
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_the_projection_ridge_removes_a_weak_offset_only_partly():
    offsets = np.diag([0.6, 0.2, 0.0])[:2].astype(np.float32)
    identity = EmbeddingProjection.create_identity(3)
    projection = EmbeddingProjection(identity.mean, offsets, identity.cohort_basis, ridge=0.04)
    projected = projection.project_vectors(normalize_vectors(np.ones(3)))
    np.testing.assert_allclose(projected / projected[2], [0.1, 0.5, 1], rtol=1e-5)
