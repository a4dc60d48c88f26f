"""SIGTERM saves as Ctrl-C does."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from sapwood.core.termination import Terminated, stopping_on_sigterm
from sapwood.eval.evaluator import Evaluator
from sapwood.learn.learner import Learner
from sapwood.runs.folder import RunFolder
from sapwood.train import callbacks as callbacks
from sapwood.train import train
from sapwood.train.state import TrainState
from tests.support.runs import SAPWOOD, history_of, metrics_of

RARELY = {"checkpoint.every": 100, "eval.tasks": 2}


def terminate():
    assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL  # or it would end the tests
    signal.raise_signal(signal.SIGTERM)


def terminate_in(patch, owner, name, call):
    """At that call, twice, as when a launcher passes on what the whole group got."""
    function, calls = getattr(owner, name), []

    def signalled(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            try:
                terminate()
            finally:
                terminate()
        return function(*arguments)

    patch.setattr(owner, name, signalled)


@pytest.mark.parametrize(
    ("owner", "name", "saved"),
    [(TrainState, "collect_rollouts", 1), (Learner, "learn", 2), (Evaluator, "held_out", 4)],
)
def test_sigterm_saves_the_last_whole_step(recipe, tmp_path, monkeypatch, owner, name, saved):
    with monkeypatch.context() as patch, pytest.raises(Terminated):
        terminate_in(patch, owner, name, call=2)
        terminate_in(patch, callbacks, "save_checkpoint", call=int(saved < 4))
        out = tmp_path / "run"
        train(recipe, out=out, overrides=RARELY)
    assert RunFolder(out).last_intact_checkpoint() == saved
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    train(recipe, out=out, overrides=RARELY, resume=True)
    train(recipe, out=tmp_path / "unbroken", overrides=RARELY)
    assert history_of(out) == history_of(tmp_path / "unbroken")


def test_an_evaluation_between_steps_does_not_delay_the_checkpoint(recipe, tmp_path, monkeypatch):
    terminate_in(monkeypatch, Evaluator, "track", call=2)
    with pytest.raises(Terminated):
        out = tmp_path / "run"
        train(recipe, out=out, overrides=RARELY | {"eval.every": 1})
    assert RunFolder(out).last_intact_checkpoint() == 2
    assert ["eval/success" in line for line in metrics_of(out)] == [True, False]


def test_a_programs_own_handler_stays():
    heard = []
    signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with stopping_on_sigterm():
            terminate()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert heard == [signal.SIGTERM]


@pytest.mark.integration
def test_sigterm_to_every_process_of_a_job_saves_and_costs_no_episode(recipe, tmp_path):
    settings = [
        "steps=100000",
        "checkpoint.every=100000",
        "rollout.isolation=process",
        "rollout.concurrency=2",
    ]
    command = [
        *SAPWOOD,
        "train",
        recipe,
        "--out",
        tmp_path / "run",
        "--json",
        *(f"--set={s}" for s in settings),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as job:
        next(line for line in job.stderr if line.startswith("step      2/"))
        workers = psutil.Process(job.pid).children(recursive=True)
        os.killpg(job.pid, signal.SIGTERM)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.terminate()
        printed, said = job.communicate()
    assert job.returncode == 143 and "Traceback" not in said
    assert "--resume" in json.loads(printed)["error"]
    lines = metrics_of(tmp_path / "run")
    assert RunFolder(tmp_path / "run").last_intact_checkpoint() == len(lines) >= 2
    assert not any(line["episodes/unscored"] for line in lines)
    assert workers and not psutil.wait_procs(workers, timeout=30)[1]
