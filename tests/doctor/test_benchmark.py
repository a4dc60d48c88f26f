"""The faults of benchmarks/doctor that no setting plants."""

from benchmarks.doctor.runner import halved_learner_temperature
from sapwood.doctor import diagnose
from sapwood.train import train


def test_the_planted_mismatch_reaches_the_learner(recipe, tmp_path):
    settings = {"steps": 1, "rollout.temperature": 0.2}
    with halved_learner_temperature():
        train(recipe, out=tmp_path / "planted", overrides=settings)
    train(recipe, out=tmp_path / "sound", overrides=settings)
    assert "sampler_mismatch" in [finding.id for finding in diagnose(tmp_path / "planted").findings]
    assert "sampler_mismatch" in diagnose(tmp_path / "sound").passed
