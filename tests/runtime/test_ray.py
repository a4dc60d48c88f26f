"""A run on Ray is the run that one process would have made."""

import socket

import pytest

from sapwood import InputError
from sapwood.train import train
from tests.support.chat import ENVS
from tests.support.ray_run import in_own_network
from tests.support.runs import episodes_of, history_of, largest_gap, metrics_of

pytestmark = pytest.mark.integration


@pytest.mark.program("bwrap")
def test_a_run_survives_a_worker_a_sampler_and_a_node_with_every_group_whole_and_none_twice(recipe, tmp_path):
    settings = {
        "env.name": f"{ENVS}:Slow",
        "env.journal": str(tmp_path / "calls"),
        "steps": 6,
        "eval.tasks": 2,
    }
    settings |= {"rollout.retries": 0, "harness.examples": False}
    settings |= {"rollout.isolation": "thread"}  # so that the journal names the actors' own processes
    cluster = {"cluster": {"env_workers": 4, "samplers": 2}, "env.seconds": 0.5}
    assert in_own_network("with_losses", recipe, tmp_path / "ray", settings | cluster) == [2, 3, 4]
    train(recipe, out=tmp_path / "alone", overrides=settings | {"env.seconds": 0})

    assert history_of(tmp_path / "ray") == history_of(tmp_path / "alone")
    for step, episodes in episodes_of(tmp_path / "ray").items():
        assert [e.id for e in episodes if e.score] == [
            f"{step}.{slot}.{n}" for slot in (0, 1) for n in range(4)
        ]
    assert [line["step"] for line in metrics_of(tmp_path / "ray") if line["episodes/retries"]] == [2, 4]
    assert largest_gap(tmp_path / "ray", after=4) < 1e-3


@pytest.mark.program("bwrap")
def test_our_own_ray_keeps_to_itself_and_holds_a_sampler_and_a_learner(recipe, tmp_path):
    settings = {"model.lora_rank": 4, "learner.lr": 1e-2, "cluster": {"samplers": 1, "learners": 2}}
    seen = in_own_network("on_its_own", recipe, tmp_path / "run", settings | {"eval.tasks": 2})
    assert (bool(seen["dashboard"]), seen["statistics"], seen["addresses"]) == (False, False, ["127.0.0.1"])
    assert largest_gap(tmp_path / "run", after=2) < 1e-3


def test_a_cluster_that_is_not_there_is_named_at_once(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with socket.socket() as not_listening, pytest.raises(InputError, match="cannot reach"):
        not_listening.bind(("127.0.0.1", 0))
        cluster = {"address": f"127.0.0.1:{not_listening.getsockname()[1]}", "env_workers": 1}
        train(recipe, out=tmp_path / "run", overrides={"cluster": cluster})
