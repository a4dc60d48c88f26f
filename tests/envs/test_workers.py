"""A user's code runs in a worker by default, where it has a main thread and can be cut off."""

import asyncio
import itertools
import os
import textwrap

import pytest

from sapwood import Action, ChatModel, Task
from sapwood.config.settings import EnvSettings, RolloutSettings
from sapwood.core.background import gather
from sapwood.core.usage import count_call
from sapwood.envs.catalog import find_env
from sapwood.envs.live import Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.workers.worker import WorkerProcess
from sapwood.runtime import lifecycle
from sapwood.train import check
from tests.support.workers import ISOLATED, play


def broken(name, how, tmp_path):
    limits = {"rollout__call_timeout": 2, "rollout__retries": 0}
    return play(name, env__how=how, env__journal=str(tmp_path / "journal"), **limits)


def test_a_verifier_that_hides_its_need_of_the_main_thread_gets_it():
    assert [(episode.reward, episode.retried) for episode in play("GuardsAnAlarm")] == [(1, ())] * 4


def test_episodes_overlap_and_share_one_copy_of_the_users_state(capfd):
    episodes = play("Shares", ["done"])
    assert [episode.score.success for episode in episodes] == [1] * 4
    assert sorted(episode.channels["count"] for episode in episodes) == [0, 1, 2, 3]
    assert len({episode.channels["pid"] for episode in episodes} - {os.getpid()}) == 1
    printed = capfd.readouterr()
    assert printed.out == "" and printed.err.count("noise") == 4


def test_a_call_that_holds_the_interpreter_costs_only_its_own_episode(tmp_path, caplog):
    held, *others = broken("Breaks", "holds", tmp_path)
    assert held.failure.summary.startswith("step took over 2 s")
    assert [(episode.reward, episode.retried) for episode in others] == [(1, ())] * 3
    assert "A call of step held up the process" in caplog.text


@pytest.mark.integration
def test_a_stall_ends_even_if_the_blame_for_it_keeps_moving(tmp_path, caplog, monkeypatch):
    readings = itertools.count(1)
    suspects = []

    def with_noise(worker, measure=WorkerProcess._thread_cpu_seconds):
        if "held up" in caplog.text:
            return measure(worker)
        threads = [call.started.thread for call in worker._running_calls()]
        suspects.append(len(threads))
        reading = next(readings)
        return {threads[reading % len(threads)]: 100.0 * reading}

    monkeypatch.setattr(WorkerProcess, "_thread_cpu_seconds", with_noise)
    held, *others = broken("Breaks", "holds", tmp_path)
    # If the stall came before most other calls had begun, its own gets enough of the blame to time out.
    assert ("Code that outlived its call held up" if max(suspects) > 2 else "held up") in caplog.text
    assert held.reward is None and [episode.reward for episode in others] == [1] * 3


@pytest.mark.integration
def test_a_crash_costs_only_its_own_episode(tmp_path):
    crashed, *others = broken("Breaks", "crashes", tmp_path)
    assert "exit code 7" in crashed.failure.summary
    assert [episode.reward for episode in others] == [1] * 3


@pytest.mark.integration
def test_a_loop_in_python_is_stopped_and_its_worker_lives_on(tmp_path):
    spun, *others = broken("Breaks", "loops", tmp_path)
    assert spun.reward is None and [episode.reward for episode in others] == [1] * 3
    journal = sorted((tmp_path / "journal").read_text().splitlines())
    assert journal == ["began 0", "began 1", "began 2", "began 3", "stopped"]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["Drifts", "Pays"])
def test_what_cannot_be_replayed_starts_anew_and_says_so(name, tmp_path):
    _, *others = broken(name, "holds", tmp_path)
    assert [[failure.summary for failure in episode.retried] for episode in others] == [
        ["its worker was lost during step"]
    ] * 3
    assert all(episode.score for episode in others)


def test_a_local_judge_stays_in_the_training_process_and_is_counted(monkeypatch):
    class Echo(ChatModel):
        async def reply(self, messages, max_tokens, temperature, seed):
            count_call(1000, 0)
            return f"{messages[0].text} {max_tokens}"

        async def prepare(self): ...

        async def close(self): ...

    monkeypatch.setattr(lifecycle, "local_helper", lambda settings, **_: Echo())
    episodes = play("Asks", ["done"], count=2, env__judge={"name": "local"})
    assert [(episode.reward, episode.usage.prompt_tokens // 1000) for episode in episodes] == [(1, 1)] * 2


def test_a_worker_outlives_sigterm_and_shows_no_secret(capfd):
    (episode,) = play("Leaks", count=1, env__api_key="FAKE-7c1d9e20b4", rollout__retries=0)
    assert "<hidden> was refused" in episode.failure.summary and "FAKE-" not in episode.failure.traceback
    assert "calling with <hidden>" in capfd.readouterr().err


def test_tasks_that_cannot_be_pickled_are_played_on_threads(caplog):
    assert [episode.reward for episode in play("HoldsALambda", ["done"], count=2)] == [1, 0]
    assert "runs in the training process" in caplog.text


def test_code_that_loads_only_once_is_played_on_threads(tmp_path, caplog):
    file = tmp_path / "once.py"
    file.write_text(
        f"open({str(tmp_path / 'lock')!r}, 'x').close()\nfrom tests.support.isolated import Plain"
    )
    assert [episode.reward for episode in play("Plain", count=2, file=file)] == [1, 1]
    assert caplog.text.count("FileExistsError") == 1


def test_a_built_in_environment_starts_no_worker():
    assert not EnvPool(find_env(EnvSettings(name="directory")), RolloutSettings()).plays_in_workers


GRADERS = """
    import itertools, signal, threading, time
    from tests.support.isolated import Plain

    calls, barrier = itertools.count(), threading.Barrier(3)

    class Graders(Plain):
        def count(self, _):
            return next(calls), threading.current_thread() is threading.main_thread()

        def wait(self, number):
            return barrier.wait(20) if number else time.sleep(0.5)

        def wait_with_alarm(self, _):
            time.sleep(0.3)
            try:
                return signal.signal(signal.SIGALRM, signal.SIG_DFL) is not None
            except ValueError:
                return False

        def hang(self, seconds):
            time.sleep(seconds)
            return seconds
"""


@pytest.mark.integration
def test_graders_keep_their_state_and_overlap_once_they_prove_to_wait(tmp_path):
    file = tmp_path / "graders.py"
    file.write_text(textwrap.dedent(GRADERS))
    source = find_env(EnvSettings(name=f"{file}:Graders"))

    async def grade_all():
        pool = EnvPool(source, RolloutSettings(call_timeout=2))

        async def grade(method, argument, keeps_state):
            try:
                return await pool.call_grader(
                    method, argument, timeout=2, keeps_state=keeps_state, name=method
                )
            except Outage as outage:
                return str(outage)

        def each(method, arguments, keeps_state=False):
            return gather(grade(method, argument, keeps_state) for argument in arguments)

        try:
            assert await each("count", range(3), keeps_state=True) == [(0, True), (1, True), (2, True)]
            assert sorted((await each("wait", range(4)))[1:]) == [0, 1, 2]
            assert await each("wait_with_alarm", range(3)) == [True] * 3
            assert await each("count", [0]) == [(3, True)]
            assert await each("hang", [0, 60, 0]) == [0, "hang took over 2 s (rollout.call_timeout)", 0]
        finally:
            await pool.close()

    asyncio.run(grade_all())


@pytest.mark.parametrize(
    ("name", "finding", "evidence"),
    [
        ("KeepsReplies", "state_leak", "KeepsReplies.replies, task.data"),
        ("SharesItsSnapshot", "broken_snapshot", ""),
    ],
)
def test_check_sees_what_is_shared_within_a_worker(name, finding, evidence, tmp_path):
    recipe = tmp_path / "r.toml"
    recipe.write_text(f"env.name = '{ISOLATED}:{name}'\ncheck.tasks = 4")
    evidence_by_id = {found.id: found.evidence for found in check(recipe).findings}
    assert evidence in evidence_by_id[finding]


@pytest.mark.integration
def test_on_ray_the_next_call_ends_the_one_that_timed_out(tmp_path, monkeypatch):
    env_workers = pytest.importorskip("sapwood.runtime.cluster.env_workers")
    monkeypatch.setattr(env_workers, "redact_streams", lambda: None)
    journal = tmp_path / "journal"
    journal.write_text("1\n2\n3\n")
    settings = EnvSettings(name=f"{ISOLATED}:Breaks", how="loops", journal=str(journal))

    async def as_an_actor():
        actor = env_workers.EnvWorker()
        await actor.prepare({"": settings}, RolloutSettings(), (frozenset(), frozenset()))
        await actor.open(0, "")
        await actor.call(0, "reset", Task("0", {}), 0)
        await actor.call(0, "step", Action("echo"))
        spinning = asyncio.create_task(actor.call(0, "step", Action("echo")))
        while not (tmp_path / "journal.broken").exists():
            await asyncio.sleep(0.2)
        await actor.call(0, "close")
        await actor.release(0)
        await actor._pools[""].close()
        return spinning.cancelled()

    assert asyncio.run(as_an_actor()) and journal.read_text().endswith("stopped\n")
