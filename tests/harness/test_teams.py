"""A team's episode: what each player sees, and what it earns."""

from dataclasses import replace

import pytest

from sapwood.config.loader import load_recipe
from sapwood.core.episode import Group
from sapwood.core.players import groups_for_credit, split_by_player
from sapwood.core.sampling import Sample
from sapwood.model.sampler import LocalSampler
from sapwood.rollout.task_order import evaluation_requests
from sapwood.runs.folder import RunFolder
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.placement import placed_agent
from sapwood.train import evaluate
from tests.support.chat import ENVS, end_of_turn, tokenizer_for
from tests.support.server import serving
from tests.support.teams import SECRETS, TEAMS


def played(env, answer, tmp_path, **overrides):
    """One episode, with every role behind a server. `answer` gets a request's texts."""
    with serving(lambda request: answer([m["content"] for m in request["messages"]])) as seen:
        settings = {"model": {"name": "m", "url": seen.url}, "env.name": f"{TEAMS}:{env}", "eval.tasks": 1}
        settings["harness.tool_format"] = "line"
        evaluate(ENVS.with_name("bare.toml"), overrides=settings | overrides, out=tmp_path / "eval")
    return RunFolder(tmp_path / "eval").episodes("model")[0]


def whispering(texts):
    """A reply names its player's secret. Only Bob's first is passed on, and Alice's reasoning is not."""
    if texts[-1] == SECRETS["alice"]:
        return "peek inside"
    return {"badger": "<think>bobcat</think>hello", "buffalo": "beaver"}.get(texts[-1], "armadillo")


PRIVATE = {
    "alice": ["aardvark", "antelope", "alpaca", "armadillo", "peek"],
    "bob.1": ["badger", "bobcat"],
    "bob.2": ["buffalo", "beaver"],
}


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_no_private_text_reaches_another_players_tokens(toy_model, isolation, monkeypatch):
    tokenizer = tokenizer_for("qwen2_5")

    async def sample(self, request):
        last = tokenizer.decode(request.context).split("<|im_end|>")[-2].rpartition("\n")[2]
        ids = (*tokenizer.encode(whispering([last])), end_of_turn("qwen2_5"))
        return Sample(ids, (-1.0,) * len(ids), "stop", 0)

    monkeypatch.setattr(LocalSampler, "sample", sample)
    settings = {"model.name": str(toy_model), "env.name": f"{TEAMS}:Whispers", "harness.tool_format": "line"}
    recipe = load_recipe(ENVS.with_name("bare.toml"), settings | {"rollout.isolation": isolation})
    with open_run(recipe) as run, placed_agent(run) as agent:
        (episode,) = agent.play(evaluation_requests(run.datasets("test", 1), seed=0), 1.0)
    assert [turn.player for turn in episode.turns] == ["alice", "alice", "bob.1", "bob.2", "alice"]
    contexts = {}
    for player_episode in split_by_player(episode):
        (row,) = player_episode.rows()
        contexts[player_episode.turns[0].player] = tokenizer.decode(row.ids)
    for player, context in contexts.items():
        for owner, words in PRIVATE.items():
            assert [word in context for word in words] == [owner == player] * len(words), (player, owner)
        assert "common rules" in context and ("bison" in context) == (player != "alice")
    assert "alpaca for alice" in contexts["alice"] and "told: hello" in contexts["alice"]
    assert [tokenizer.decode(row.ids) for row in episode.rows()] == list(contexts.values())


def test_a_player_gets_its_own_reward_or_its_roles_or_the_teams_and_all_the_shaping(tmp_path):
    episode = played("Whispers", whispering, tmp_path)
    assert (episode.ending, episode.reward) == ("done", 1.5)
    alice, first, second = split_by_player(episode)
    assert [player_episode.reward for player_episode in (alice, first, second)] == [1.5, -0.5, 3.5]
    assert [player_episode.solved for player_episode in (alice, first, second)] == [True, False, True]
    assert [turn.shaping for turn in alice.turns] == [{}, {"chat": 0.5}, {}]
    assert split_by_player(alice) == [alice]


def test_player_episodes_are_grouped_by_task_and_role_or_by_task_alone(tmp_path):
    episode = played("Whispers", whispering, tmp_path)
    assert groups_for_credit([Group("g", (episode,))], per_role=True) == []  # a server gives no tokens
    turns = tuple(replace(turn, reply_ids=(1,), sampler_logprobs=(-1.0,)) for turn in episode.turns)
    groups = [Group("g", (replace(episode, turns=turns),) * 2)]
    assert {g.id: len(g.episodes) for g in groups_for_credit(groups, per_role=True)} == {
        "g/alice": 2,
        "g/bob": 4,
    }
    assert {g.id: len(g.episodes) for g in groups_for_credit(groups, per_role=False)} == {"g": 6}


def test_a_reply_outside_the_options_is_asked_for_again_until_the_limit(tmp_path):
    def answer(texts):
        return "edge" if texts[0] == "two" or len(texts) == 2 else " Heads."

    episode = played("Coins", answer, tmp_path)
    statuses = [(turn.role, turn.status) for turn in episode.turns]
    assert statuses == [("odd", "invalid"), ("even", "invalid"), ("odd", "ok"), *[("even", "invalid")] * 2]
    assert episode.ending == "bad_actions" and episode.turns[2].seen == "Reply with one of: heads, tails"


def test_the_turn_limit_is_each_players_and_a_guard_stops_the_team(tmp_path):
    assert played("Coins", lambda _: "heads", tmp_path / "a", **{"harness.max_turns": 2}).solved
    cut = played("Coins", lambda _: "heads", tmp_path / "b", **{"harness.max_turns": 1})
    assert (cut.ending, len(cut.turns)) == ("turn_cap", 2)
    guard = {"on": "input", "pattern": "told", "then": "stop"}
    stopped = played("Whispers", whispering, tmp_path / "c", **{"roles.alice.harness.guards": [guard]})
    assert (stopped.ending, len(stopped.turns), stopped.solved) == ("guard", 4, False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("name", "cannot have that name"),
        ("kind", "must be a sapwood.Role"),
        ("tool", "names search, which is no tool"),
        ("none", "has no roles"),
        ("role", "'won', which is no role"),
        ("twice", "asked one player twice at once"),
        ("text", "play yielded 'hi'"),
        ("nobody", "asked nobody"),
        ("options", "give a list of texts"),
        ("crowd", "over 3 players"),
        ("own", "rewarded 'won', which is no role"),
        ("nan", "a finite number for each role"),
    ],
)
def test_a_faulty_team_is_told_the_cause(fault, message, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.harness.team.MAX_PLAYERS", 3)
    with pytest.raises(Exception, match=message) as raised:
        played("Faulty", lambda _: "hello", tmp_path, **{"env.fault": fault})
    assert raised.value.part in ("state", "verifier")


def test_an_exact_option_comes_first_and_the_first_seat_has_a_name(tmp_path):
    episode = played("Relay", lambda texts: "x" if texts == ["first"] else "X", tmp_path)
    assert episode.solved and [player_episode.reward for player_episode in split_by_player(episode)] == [
        -1,
        2,
    ]


def test_a_tool_that_ends_a_reply_shows_its_result_with_the_next_ask(tmp_path):
    assert played("Post", lambda _: "send it", tmp_path).turns[1].seen == "Sent.\nsecond"
