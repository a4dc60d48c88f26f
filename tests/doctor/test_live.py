"""The doctor during a run, and what a run logs for it and for trackers."""

import json
import os
import subprocess

import pytest

from sapwood import InputError, RunError
from sapwood.doctor import diagnose
from sapwood.logs.loader import open_log
from sapwood.runs.folder import RunFolder
from sapwood.train import evaluate, train
from tests.support.chat import ENVS
from tests.support.runs import SAPWOOD, at_step, history_of, metrics_of
from tests.support.server import serving

CUT = {"env.name": f"{ENVS}:Chat", "steps": 8}


def test_each_finding_is_told_once_and_the_doctor_agrees_afterwards(recipe, tmp_path, caplog):
    train(recipe, out=tmp_path / "run", overrides=CUT)
    told = [record.getMessage() for record in caplog.records if record.name == "sapwood.doctor.live"]
    assert [message.partition(":")[0] for message in told] == [
        "truncation (harness)",
        "all_fail_groups, from truncation",
    ]
    assert [finding.id for finding in diagnose(tmp_path / "run").findings] == [
        "truncation",
        "all_fail_groups",
    ]


def test_a_run_without_signal_can_be_stopped_and_resumed(recipe, tmp_path):
    with pytest.raises(RunError, match=r"for 3 steps.* truncation: .*max_turn_tokens=12") as stop:
        train(recipe, out=tmp_path / "run", overrides=CUT | {"doctor": {"stop_after": 3, "live": False}})
    assert stop.value.part == "harness" and max(RunFolder(tmp_path / "run").checkpoints()) == 3
    assert train(recipe, out=tmp_path / "run", overrides=CUT, resume=True).steps == 8


def test_a_run_with_signal_is_neither_stopped_nor_changed(recipe, tmp_path):
    for name, doctor in {"watched": {"stop_after": 2}, "alone": {"live": False}}.items():
        train(recipe, out=tmp_path / name, overrides={"doctor": doctor})
    assert history_of(tmp_path / "watched") == history_of(tmp_path / "alone")


def test_a_fault_in_the_doctor_does_not_cost_the_run(recipe, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sapwood.doctor.live.examine", lambda *_: 1 / 0)
    assert train(recipe, out=tmp_path / "run").steps == 4 and caplog.text.count("The doctor failed") == 1


def test_the_checkpoint_before_an_onset_is_kept(recipe, tmp_path):
    outage = tmp_path / "outage"
    out = tmp_path / "run"
    settings = {"env.name": f"{ENVS}:GoesWrong", "env.flag": str(outage), "checkpoint.keep": 2, "steps": 12}
    train(recipe, out=out, overrides=settings, on_step=at_step(4, outage.touch))
    assert diagnose(out).findings[0].onset_step == 5
    assert list(RunFolder(out).checkpoints()) == [4, 10, 12]


def test_episodes_are_logged_with_their_advantages_and_answers(recipe, tmp_path):
    train(recipe, out=tmp_path / "run", overrides={"steps": 1})
    folder = RunFolder(tmp_path / "run")
    groups = {}
    for rollout, episode in zip(
        open_log(folder.path).rollouts(), folder.episodes("step-000001"), strict=True
    ):
        assert (rollout.reward, rollout.channels, rollout.tokens) == (
            episode.reward,
            episode.channels,
            episode.reply_tokens,
        )
        assert [move.result for move in rollout.moves] == episode.results
        groups.setdefault(rollout.group, []).append((rollout.reward, rollout.advantage))
    for members in groups.values():
        mean = sum(reward for reward, _ in members) / len(members)
        assert [advantage > 0 for _, advantage in members] == [reward > mean for reward, _ in members]
    train(recipe, out=tmp_path / "other", overrides={"steps": 1, "env.name": "directory", "eval.tasks": 1})
    assert all(r.answer.istitle() for r in open_log(tmp_path / "other").rollouts())


def test_evaluations_in_two_harnesses_can_be_joined(tmp_path):
    recipe = tmp_path / "r.toml"
    recipe.write_text(f"env = '{ENVS}:Arithmetic'\neval.split = 'validation'\nharness.max_turns = 1")
    with serving(lambda request: "done" if "Say done" in str(request) else "hm") as seen:
        for name in ("Say done", "Hurry"):
            settings = {
                "model": {"name": "m", "url": seen.url},
                "harness.instructions": name,
                "eval.tasks": 20,
            }
            evaluate(recipe, overrides=settings, out=tmp_path / name)
    findings = diagnose(tmp_path / "Hurry", also=[tmp_path / "Say done"]).findings
    (finding,) = (finding for finding in findings if finding.id == "harness_sensitivity")
    assert finding.numbers == {"spread": 1} and "Say done solves" in finding.evidence


def test_metrics_reach_tensorboard_and_read_back(recipe, tmp_path):
    out = tmp_path / "run"
    exported = {"export.tensorboard": True}
    train(recipe, out=out, overrides=exported | {"steps": 2})
    train(recipe, out=out, overrides=exported, resume=True)
    rewards = {reading.step: reading.signals["reward"] for reading in open_log(out / "tensorboard").metrics}
    assert rewards == pytest.approx({line["step"]: line["reward/mean"] for line in metrics_of(out)})


@pytest.mark.integration
def test_metrics_reach_wandb_without_secrets(recipe, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(tmp_path)}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    settings = [f"env.name={ENVS}:Chat", "env.api_key=hunter2", "export.wandb=trial", "steps=1"]
    command = [
        *SAPWOOD,
        "train",
        recipe,
        "--out",
        tmp_path / "run",
        "--json",
        *(f"--set={s}" for s in settings),
    ]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert json.loads(done.stdout)["steps"] == 1
    (record,) = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    assert b"reward/mean" in record.read_bytes() and b"hunter2" not in record.read_bytes()


def test_a_missing_tracker_is_named_before_the_run(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.core.extras.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"\[wandb\]"):
        train(recipe, out=tmp_path / "run", overrides={"export.wandb": "trial"})
    assert not (tmp_path / "run").exists()
