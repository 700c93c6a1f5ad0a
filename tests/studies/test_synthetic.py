import json

import pytest

from mmcore.report.output import write_report
from mmcore.report.synthetic import build_synthetic_report
from mmcore.studies.synthetic import run_synthetic_study


@pytest.fixture(scope="module")
def study():
    return run_synthetic_study(ratios_db=(-10, 0), spreads_db=(8,))


def test_uncertainty_training_and_decoding_is_most_accurate_on_noisy_data(study):
    for condition in study.conditions:
        accuracy = {
            method: estimate.value
            for method, estimate in condition.accuracy.items()
            if method[0] != "clean"
        }
        assert max(accuracy, key=accuracy.get) == ("uncertainty", "uncertainty")
        assert condition.distance["uncertainty"].high < condition.distance["noisy"].low


def test_noise_variance_matches_ratio_db():
    (condition,) = run_synthetic_study(ratios_db=(10,), spreads_db=(4,), n_replicates=2).conditions
    clean, noisy = condition.train_samples["clean"], condition.train_samples["noisy"]
    assert clean.var(axis=(0, 1)).mean() / (noisy - clean).var() == pytest.approx(10, rel=0.2)


def test_report_contains_means_and_intervals(study, tmp_path):
    write_report(build_synthetic_report(study), tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["draws"] == 10
    assert "ellipses.png" in results["files"]
    for condition in results["conditions"]:
        estimate = condition["accuracy"]["uncertainty"]["uncertainty"]
        assert estimate["low"] < estimate["value"] < estimate["high"]
