"""An encoder of plain vectors, and corpora of them with known subject, session and device terms."""

from dataclasses import dataclass

import numpy as np

from mmcore.datasets.records import MediaRecord

N_FEATURES = 200


@dataclass(frozen=True)
class VectorEncoder:
    """Media is a pair of a vector and the standard deviation of its noise."""

    def extract_features(self, media):
        return media if media[0].any() else None

    def measure_quality(self, features):
        return np.log([features[1]])

    def augment_media(self, media, rng):
        vector, noise_std = media
        added_std = rng.uniform(0, 4)
        return vector + added_std * rng.standard_normal(N_FEATURES), np.hypot(noise_std, added_std)

    def train_parameters(self, features, labels):
        return None

    def compute_vectors(self, parameters, features):
        return features[0]


def generate_corpus(seed, subject_count, *, device_seed=None, device_std=0.6, noise_std=1.0):
    """Return three sessions of two records for each subject, all from one device."""
    device_rng = np.random.default_rng([1, seed if device_seed is None else device_seed])
    device = device_std * device_rng.standard_normal(N_FEATURES)
    rng = np.random.default_rng(seed)
    records = []
    for subject in range(subject_count):
        identity = device + rng.standard_normal(N_FEATURES)
        for session in range(3):
            mean = identity + 0.6 * rng.standard_normal(N_FEATURES)
            for vector in mean + noise_std * rng.standard_normal((2, N_FEATURES)):
                records.append(MediaRecord(f"{seed}-{subject}", str(session), (vector, noise_std)))
    return records
