"""Training on a taskset that comes with `verifiers` 0.4."""

import pytest

from sapwood.adapters.verifiers import Verifiers
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support.chat import play_moves
from tests.support.peers import openenv_server, python_with

pytestmark = pytest.mark.integration


def test_the_packages_own_openenv_taskset_plays_the_user_in_a_training_run(recipe, tmp_path):
    with openenv_server(tmp_path) as url:
        config = {"taskset": {"base_url": f"{url}/echo", "resets": [{"seed": seed} for seed in range(3)]}}
        options = {"id": "openenv", "config": config, "python": python_with("mcp2")}
        env = Verifiers(**options)
        settings = {f"env.{key}": value for key, value in options.items()} | {"env.name": "verifiers"}
        played = play_moves("verifiers", ["hey", "hello"], **settings)
        assert '"echoed_message": "hey"' in played.exchanges[0].results[0]
        assert played.score.success == pytest.approx(0.8)
        assert not env.tools
        settings |= {"steps": 1, "eval.tasks": 0, "rollout.concurrency": 1}
        train(recipe, overrides=settings | {"algorithm.tasks_per_step": 1}, out=tmp_path / "run")
    assert [episode.score is not None for episode in RunFolder(tmp_path / "run").episodes(1)] == [True] * 4
