"""Clients of `sapwood serve` that vanish, or are only slow. With default settings, and a clock of ours."""

import asyncio
import http.client
import json
import random
import time
from types import SimpleNamespace

import openai
import pytest

from sapwood.core.episode import Score, Turn
from sapwood.runs.folder import RunFolder
from sapwood.serve import episode_queue, patience
from sapwood.serve.grouper import EpisodeGrouper
from sapwood.serve.open_episode import EpisodeKey, OpenEpisode
from sapwood.train.buffer import RolloutBuffer
from tests.support.runs import metrics_of
from tests.support.serving import ask, messages_of, post, reward, scripted_server, serve_to

LONG_REPLY = "word " * 40


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(patience, "time", clock)
    return clock


@pytest.fixture
def server():
    with scripted_server(LONG_REPLY, algorithm__group_size=3) as server:
        yield server


def call(server, episode, task="t"):
    """On a connection of its own, which it then closes."""
    return post(
        server.url, f"/tasks/{task}/episodes/{episode}/v1/chat/completions", {"messages": messages_of("hi")}
    )


def finish(server, episode, value, task="t"):
    assert call(server, episode, task)[0] == 200
    assert post(server.url, f"/tasks/{task}/episodes/{episode}/v1/reward", {"reward": value})[0] == 200


def after(seconds, clock, server, taking):
    """The step, if it has begun by then. The end of an episode of another task makes the server look."""
    clock.now += seconds
    for _ in range(2):
        post(server.url, f"/tasks/{random.random()}/episodes/e/v1/reward", {"error": "no matter"})
    return taking.result() if taking.done() else None


def rewards_in(group):
    return [episode.reward for episode in group.episodes]


def begun(server, **fields):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    body = json.dumps({"messages": messages_of("hi"), **fields})
    connection.request("POST", "/tasks/t/episodes/gone/v1/chat/completions", body)
    return connection


def dies_in_a_call(server):
    server.sampler.seconds = 600
    connection = begun(server)
    while not post(server.url, "/v1/status", b"", "GET")[1]["open_episodes"]:
        time.sleep(0.01)
    connection.close()


def dies_in_a_stream(server):
    server.sampler.seconds = 0.05
    connection = begun(server, stream=True)
    with connection.getresponse() as response:
        response.readline()
        server.sampler.seconds = 600
    connection.close()


@pytest.mark.parametrize(
    ("dies", "expected"),
    [
        (lambda server: None, [1, 0]),
        (lambda server: call(server, "gone"), [None, 1, 0]),
        (dies_in_a_call, [None, 1, 0]),
        (dies_in_a_stream, [None, 1, 0]),
    ],
    ids=["before its first call", "between calls or before its reward", "in a call", "in a stream"],
)
def test_a_group_goes_on_without_a_client_that_died(server, clock, dies, expected):
    taking = server.taking()
    dies(server)
    server.sampler.seconds = 0
    finish(server, "a", 1)
    finish(server, "b", 0)
    assert after(19, clock, server, taking) is None
    assert rewards_in(after(2, clock, server, taking).groups[0]) == expected


def test_a_client_that_is_still_connected_is_waited_for_longer(server, clock):
    taking = server.taking()
    ask(server.client("slow"), messages_of("hi"))
    finish(server, "a", 1)
    finish(server, "b", 0)
    assert after(49, clock, server, taking) is None
    assert rewards_in(after(2, clock, server, taking).groups[0]) == [None, 1, 0]


def test_patience_grows_with_the_pauses_of_those_that_came_back(server, clock):
    taking = server.taking()
    for name in ("gone", "a", "b"):
        call(server, name)
    assert after(100, clock, server, taking) is None  # too few rewards to go on with
    finish(server, "a", 1)
    finish(server, "b", 0)
    assert after(99, clock, server, taking) is None
    assert after(2, clock, server, taking)


def test_the_time_of_an_update_is_not_held_against_a_client(server, clock):
    call(server, "slow")
    finish(server, "a", 1)
    finish(server, "b", 0)
    clock.now += 1000
    taking = server.taking()
    assert after(0, clock, server, taking) is None
    finish(server, "slow", 0.5)
    assert rewards_in(taking.result(20).groups[0]) == [0.5, 1, 0]


def test_no_group_goes_short_while_the_step_waits_for_others(clock):
    with scripted_server("done", algorithm__group_size=3, algorithm__tasks_per_step=2) as server:
        taking = server.taking()
        call(server, "slow")
        finish(server, "a", 1)
        finish(server, "b", 0)
        assert after(1000, clock, server, taking) is None
        finish(server, "slow", 0.5)
        for name in "abc":
            finish(server, name, 0, task="other")
        assert [rewards_in(group) for group in taking.result(20).groups] == [[0.5, 1, 0], [0, 0, 0]]


def test_a_replacement_takes_the_place_of_a_client_that_died(clock):
    with scripted_server("done") as server:
        taking = server.taking()
        call(server, "gone")
        finish(server, "a", 1)
        finish(server, "again", 0)
        (group,) = after(21, clock, server, taking).groups
    assert rewards_in(group) == [None, 1, 0]
    assert {episode.group_id for episode in group.episodes} == {group.id}


@pytest.mark.parametrize("had_begun", [True, False])
def test_a_slow_client_is_trained_later_against_its_group(server, clock, had_begun):
    taking = server.taking()
    if had_begun:
        call(server, "slow")
    finish(server, "a", 1)
    finish(server, "b", 0)
    assert after(21, clock, server, taking)
    taking = server.taking()
    finish(server, "slow", 0.5)
    assert after(100, clock, server, taking) is None  # it is no group of its own
    for name in "abc":
        finish(server, name, 0, task="other")
    batch = taking.result(20)
    _, late = batch.groups
    assert rewards_in(late) == [1, 0, 0.5]
    assert [bool(episode.sampled_tokens) for episode in late.episodes] == [False, False, True]
    assert [episode.task.data["episode"] for episode in batch.episodes] == [*"abc", "slow"]


def test_an_agent_that_always_runs_too_few_still_makes_steps(clock):
    with scripted_server("done", algorithm__group_size=4) as server:
        for step in range(2):
            taking = server.taking()
            finish(server, f"a{step}", 1)
            finish(server, f"b{step}", 0)
            assert rewards_in(after(21, clock, server, taking).groups[0]) == [1, 0]


def test_dead_clients_do_not_use_up_the_room_for_episodes(monkeypatch):
    monkeypatch.setattr(episode_queue, "GIVE_UP_SECONDS", 0)
    with scripted_server("done", serve__max_episodes=2) as server:
        assert [call(server, name)[0] for name in ("gone", "a", "b", "a", "gone")] == [200] * 4 + [410]


@pytest.mark.parametrize("seed", range(20))
def test_every_reward_is_trained_once_or_counted_as_dropped(clock, seed):
    rng = random.Random(seed)
    waiting = patience.Patience(20)
    grouper = EpisodeGrouper(RolloutBuffer(0), waiting)
    playing = []
    batches = []
    rewarded = 0
    turn = Turn((), 0, (1,), (2,), (-1.0,), "", "stop", 0)
    recorder = SimpleNamespace(trace=SimpleNamespace(turns=[turn], seed=0), ending="done")
    with waiting.waiting():
        for number in range(300):
            clock.now += rng.choice([0, 0, 0, 1, 30])
            if playing and rng.random() < 0.5:
                open_episode = playing.pop(rng.randrange(len(playing)))
                if rng.random() < 0.8:  # else it has died
                    open_episode.group.playing.remove(open_episode)
                    grouper.add(open_episode.group, open_episode.to_episode(Score(1.0)))
                    rewarded += 1
            else:
                task = rng.choice("xyz")
                group, name = grouper.join(task, 4, 1)
                playing.append(OpenEpisode(EpisodeKey(task, str(number)), name, group, recorder, waiting.now))
                group.playing.append(playing[-1])
            batches += filter(None, [grouper.take(1, ())])
    batches += grouper._late
    if len(grouper.buffer):
        batches.append(grouper.buffer.take(len(grouper.buffer)))
    trained = [e for batch in batches for group in batch.groups for e in group.episodes if e.sampled_tokens]
    assert len({episode.task.data["episode"] for episode in trained}) == len(trained) > 50
    assert len(trained) + sum(len(group.episodes) for group in grouper._open.values()) == rewarded
    assert all(len({e.task.id for e in group.episodes}) == 1 for batch in batches for group in batch.groups)


@pytest.mark.parametrize("algorithm", ["grpo", "gigpo"])
def test_a_late_episode_gets_the_advantage_that_it_would_have_had(toy_model, tmp_path, algorithm):
    async def agents(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as server:

            async def play(task, name, value):
                client = server.with_options(base_url=f"{url}/tasks/{task}/episodes/{name}/v1")
                await ask(client, messages_of("hi"))
                if value is not None:
                    await reward(client, reward=value)

            for name, value in [("slow", None), ("a", 1), ("b", 0)]:
                await play("t", name, value)
            while (await server.get("/status", cast_to=object))["step"] < 2:
                await asyncio.sleep(0.05)
            await reward(server.with_options(base_url=f"{url}/tasks/t/episodes/slow/v1"), reward=1)
            for name, value in [("a", 1), ("b", 0), ("c", 1)]:
                await play("other", name, value)

    settings = {"model.name": str(toy_model), "steps": 2, "harness.max_turn_tokens": 4, "serve.patience": 1}
    settings["algorithm"] = {"name": algorithm, "tasks_per_step": 1, "group_size": 3}
    serve_to(agents, "quickstart", tmp_path / "run", **settings)
    assert [line["episodes/unscored"] for line in metrics_of(tmp_path / "run")] == [1, 0]
    lines = RunFolder(tmp_path / "run").episodes_path(2).read_text().splitlines()
    late, *others = (record for record in map(json.loads, lines) if "advantages" in record)
    assert (late["task"]["data"]["episode"], [other["reward"] for other in others]) == ("slow", [1, 0, 1])
    assert late["advantages"][0] > 0
    if algorithm == "grpo":  # both groups have the rewards 1, 1 and 0
        assert late["advantages"] == pytest.approx(others[0]["advantages"])
