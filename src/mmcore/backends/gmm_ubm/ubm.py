"""Training of the universal background model (UBM)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmcore._caching import cached_property
from mmcore._types import Array
from mmcore.datasets.sampling import select_spaced_indices
from mmcore.features.fbank import UtteranceFeatures
from mmcore.features.mel import create_dct_basis
from mmcore.mixture import vq
from mmcore.mixture.data.inputs import create_dataset
from mmcore.mixture.em.loop import run_em
from mmcore.mixture.m_step.update import MStep, MStepResult
from mmcore.mixture.parameters import MixtureParameters, as_matrices, symmetrize_covariances
from mmcore.mixture.statistics import SufficientStatistics

_COARSE_LEVELS = 3
_MIN_FRAMES_PER_COMPONENT = 50
_COVARIANCE_PRIOR_FRAMES = 50
_REG_COVAR = 0.01


@dataclass(frozen=True, eq=False)
class UniversalBackgroundModel:
    """Full-covariance mixtures of a population's log mel spectra.

    Attributes
    ----------
    mixture : MixtureParameters
        From which speakers are adapted.
    coarse_mixture : MixtureParameters
        Up to 8 components, for channel and noise estimation.
    """

    mixture: MixtureParameters
    coarse_mixture: MixtureParameters

    @cached_property
    def cepstral_loadings(self) -> Array:
        """Square roots of the covariances, float32 of shape (n_components, n_bands, n_bands).

        Column i is what cepstral order i adds to the lower orders.
        """
        n_bands = self.mixture.means.shape[1]
        basis = create_dct_basis(n_bands, n_bands)
        factors = np.linalg.cholesky(basis.T @ self.mixture.covariances @ basis)
        return np.asarray(basis @ factors, dtype=np.float32)

    def drop_low_bands(self, count: int) -> "UniversalBackgroundModel":
        """Return the marginal distribution of all but the first `count` bands."""
        if not count:
            return self
        marginals = (
            replace(
                mixture,
                means=mixture.means[:, count:].copy(),
                covariances=mixture.covariances[:, count:, count:].copy(),
            )
            for mixture in (self.mixture, self.coarse_mixture)
        )
        return UniversalBackgroundModel(*marginals)


@dataclass(frozen=True, kw_only=True)
class _CepstralShrinkageMStep(MStep):
    """An M step that shrinks each covariance toward one with uncorrelated MFCCs."""

    n_frames: int

    def update(self, current: MixtureParameters, statistics: SufficientStatistics) -> MStepResult:
        result = super().update(current, statistics)
        mixture = result.parameters
        n_bands = mixture.means.shape[1]
        basis = create_dct_basis(n_bands, n_bands)
        counts = self.n_frames * mixture.weights[:, None, None]
        data_weights = np.maximum(counts / (counts + _COVARIANCE_PRIOR_FRAMES), np.eye(n_bands))
        cepstral_covariances = data_weights * (basis.T @ mixture.covariances @ basis)
        covariances = symmetrize_covariances(basis @ cepstral_covariances @ basis.T)
        return result._replace(parameters=replace(mixture, covariances=covariances))


@dataclass(frozen=True)
class UbmTrainer:
    """Fits up to ``2**max_levels`` components to a bounded, evenly spaced subsample of speech."""

    max_levels: int
    max_utterances: int = 1000
    max_frames: int = 150_000
    n_iterations: int = 8

    def train_ubm(self, utterances: Sequence[UtteranceFeatures]) -> UniversalBackgroundModel:
        """Fit both mixtures."""
        frames = self._pool_speech_frames(utterances)
        levels = int(np.clip(np.log2(len(frames) / _MIN_FRAMES_PER_COMPONENT), 0, self.max_levels))
        return UniversalBackgroundModel(
            self._fit_mixture(frames, levels),
            self._fit_mixture(frames, min(levels, _COARSE_LEVELS)),
        )

    def _pool_speech_frames(self, utterances: Sequence[UtteranceFeatures]) -> Array:
        """Stack speech frames, restricted to the bands that at least half of the segments have."""
        indices = select_spaced_indices(len(utterances), self.max_utterances).tolist()
        segments = [segment for index in indices for segment in utterances[index].segments]
        n_bands = sorted(segment.frames.shape[1] for segment in segments)[len(segments) // 2]
        frames = np.vstack(
            [s.frames[s.vad_mask, :n_bands] for s in segments if s.frames.shape[1] >= n_bands]
        )
        stride = -(-len(frames) // self.max_frames)
        return np.ascontiguousarray(frames[::stride])

    def _fit_mixture(self, frames: Array, levels: int) -> MixtureParameters:
        """Fit up to ``2**levels`` components by a fixed number of EM iterations."""
        means, variances, _ = vq(frames, levels)
        weights = np.full(len(means), 1 / len(means))
        initial = MixtureParameters(weights, means, as_matrices(variances + _REG_COVAR))
        m_step = _CepstralShrinkageMStep("full", reg_covar=_REG_COVAR, n_frames=len(frames))
        dataset = create_dataset(frames).validate_values()
        result = run_em(dataset, initial, m_step, tol=0, max_iter=self.n_iterations)
        return replace(result.parameters, n_threads=1)  # Model files store this value.
