"""Kaldi filterbanks against kaldi-native-fbank."""

import numpy as np
import pytest

from mmcore.features.kaldi_fbank import compute_kaldi_fbank

knf = pytest.importorskip("kaldi_native_fbank")


@pytest.mark.parametrize(
    ("sample_rate", "n_bands", "n_samples"), [(16000, 80, 8123), (16000, 80, 400), (8000, 40, 4000)]
)
@pytest.mark.parametrize("amplitude", [0.0, 0.1, 3000.0])
def test_features_equal_kaldi_native_fbank(sample_rate, n_bands, n_samples, amplitude):
    noise = np.random.default_rng(0).normal(size=n_samples)
    samples = amplitude * (noise + 2 * np.sin(0.2 * np.arange(n_samples)) + 0.5)
    options = knf.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.samp_freq = sample_rate
    options.mel_opts.num_bins = n_bands
    fbank = knf.OnlineFbank(options)
    fbank.accept_waveform(sample_rate, samples.tolist())
    fbank.input_finished()
    expected = np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)])
    actual = compute_kaldi_fbank(samples, sample_rate, n_bands)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=2e-3)
