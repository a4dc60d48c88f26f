"""All that a real run of TRL leaves behind."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sapwood.doctor import diagnose
from sapwood.logs.loader import open_log
from tests.support.fuzz import flipped, survives
from tests.support.paths import SUPPORT

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def run(toy_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("trl")
    script = SUPPORT / "trl_run.py"
    # These steps are so quick that the progress bar would skip some.
    env = os.environ | {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}
    with (out / "train.log").open("w") as console:
        subprocess.run(
            [sys.executable, "-u", script, toy_model, out],
            stdout=console,
            stderr=console,
            env=env,
            check=True,
        )
    return out


def test_its_state_its_console_and_its_events_agree(run):
    state, *others = (
        open_log(run / name) for name in ("checkpoint-6/trainer_state.json", "train.log", "runs")
    )
    assert [reading.step for reading in state.metrics] == [1, 2, 3, 4, 5, 6]
    for log in others:
        assert log.framework == "trl"
        for ours, theirs in zip(state.metrics, log.metrics, strict=True):
            assert (theirs.step, theirs.channels) == (ours.step, {"accuracy": 0, "tags": 0})
            assert theirs.signals == pytest.approx(ours.signals, rel=1e-3)


def test_its_folder_is_diagnosed_in_its_own_settings(run):
    diagnosis = diagnose(run)
    assert (diagnosis.framework, diagnosis.steps, diagnosis.episodes, diagnosis.notes) == ("trl", 6, 48, ())
    causes = {finding.id: finding.caused_by for finding in diagnosis.findings}
    assert causes == {"truncation": None, "dead_reward": "truncation", "all_fail_groups": "truncation"}
    assert diagnosis.success_channel == "accuracy"
    assert diagnosis.findings[0].settings == {"max_completion_length": 16}


def test_its_completions_are_groups_with_answers(run):
    rollouts = list(open_log(run / "checkpoint-3").rollouts())
    assert len({(rollout.step, rollout.group) for rollout in rollouts}) == 12
    first = rollouts[0]
    assert (first.channels, first.advantage) == ({"accuracy": 0, "tags": 0}, 0)
    assert f"{int(first.answer) - 1} + 1?" in first.prompt


def test_a_batch_that_is_logged_again_counts_once_and_a_damaged_one_is_survived(run, tmp_path):
    first = run / "completions" / "completions_00001.parquet"
    folder = tmp_path / "completions"
    folder.mkdir()
    copies = [Path(shutil.copy(first, folder / f"completions_0000{step}.parquet")) for step in (1, 2)]
    assert diagnose(folder).episodes == 8
    rng = random.Random(0)
    for _ in range(40):
        copies[1].write_bytes(flipped(first.read_bytes(), rng))
        assert survives(folder, tmp_path)
