"""Episodes whose environment or verifier breaks, hangs or crashes, with a scripted model."""

import logging
import time

import psutil
import pytest

from sapwood.core import background
from sapwood.rollout import runner
from tests.support.chat import play


@pytest.fixture
def journal(tmp_path):
    path = tmp_path / "journal"
    path.touch()
    return path


def test_the_instance_that_lists_the_tasks_is_closed_too(journal):
    play("Lister", ["done"], env__journal=str(journal))
    assert journal.read_text() == "step done\nclose\nclose\n"


def test_an_oversized_prompt_fails_alone_and_unscored():
    oversized, other = play("Oversized", ["done"], count=2, context_limit=200)
    assert (oversized.reward, oversized.ending, oversized.failure.part) == (None, "context_limit", "tasks")
    assert (oversized.rows(), other.reward) == ([], 1)


@pytest.mark.parametrize("verdict", ["none", "nan", "infinite", "text", "raises", "bad_shaping"])
def test_a_broken_verdict_is_unscored_and_never_zero(verdict):
    (episode,) = play("Graded", ["done"], env__verdict=verdict)
    assert (episode.reward, episode.failure.part) == (None, "verifier")


def test_success_is_kept_apart_from_shaping():
    (episode,) = play("Graded", ["done"], env__verdict="shaped")
    assert (episode.channels, episode.reward) == ({"success": 1, "format": -0.25}, 0.75)
    assert episode.score.assertions == {"said_done": True}


def test_the_first_failure_is_shown_in_full_and_once(caplog):
    play("Graded", ["done"], count=4, env__verdict="raises")
    assert caplog.text.count("Traceback") == 1 and "1 / 0" in caplog.text


def test_a_retry_starts_afresh(journal):
    (episode,) = play("Flaky", ["echo", "hello", "done"], env__journal=str(journal))
    assert journal.read_text().split("\n") == ["step echo", "step hello", "close", "step done", "close", ""]
    assert [turn.reply for turn in episode.turns] == ["done"] and episode.turns[0].kept == 0
    assert [failure.part for failure in episode.retried] == ["state"] and episode.reward == 1


@pytest.mark.parametrize(("where", "part"), [("reset", "state"), ("step", "state"), ("verify", "verifier")])
def test_every_call_has_a_deadline_and_the_environment_is_still_closed(journal, where, part):
    limits = {"rollout__call_timeout": 0.5, "rollout__retries": 0}
    (episode,) = play("Hangs", ["done"], env__where=where, env__journal=str(journal), **limits)
    assert (episode.reward, episode.failure.part) == (None, part)
    assert episode.failure.summary.startswith(f"{where} took over 0.5 s")
    assert journal.read_text().endswith("close\n")


def test_an_episode_has_a_deadline_and_a_slow_step_says_what_it_waits_for(journal, monkeypatch, caplog):
    monkeypatch.setattr(runner, "SLOW_SECONDS", 0.1)
    with caplog.at_level(logging.WARNING):
        (episode,) = play("HangsAsync", ["done"], rollout__episode_timeout=0.7, env__journal=str(journal))
    assert episode.reward is None and "rollout.episode_timeout" in episode.failure.summary
    assert "Waiting for step on task 0" in caplog.text
    assert journal.read_text() == "close\nclose\n"


def test_an_async_method_that_blocks_is_named(monkeypatch, caplog):
    monkeypatch.setattr(background, "STALL_SECONDS", 0.1)
    play("BlocksTheLoop", ["done"])
    assert "blocking every episode" in caplog.text and "time.sleep(1)" in caplog.text


def test_a_spinning_environment_is_killed_with_its_children(journal):
    isolated = {"rollout__isolation": "process", "rollout__call_timeout": 4, "rollout__retries": 0}
    (episode,) = play("Spins", ["done"], env__journal=str(journal), **isolated)
    assert episode.failure.summary.startswith("step took over")

    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    time.sleep(0.2)
    assert [is_alive(int(pid)) for pid in journal.read_text().split()] == [False, False]


def test_a_crashed_process_costs_only_its_own_episode():
    crashed, *others = play(
        "Crashes", ["done"], count=3, rollout__isolation="process", rollout__concurrency=1
    )
    assert crashed.reward is None and "process was lost" in crashed.failure.summary
    assert [episode.reward for episode in others] == [1, 1]
