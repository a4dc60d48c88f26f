"""The agent loop's limits, and its answers to bad actions, with a scripted model."""

import pytest

from tests.support.chat import Scripted, play, tokenizer_for

LONG = "echo" + " there" * 100


def test_each_limit_is_recorded_as_itself():
    (by_tokens,) = play("Chat", [LONG], harness__max_turn_tokens=5)
    (by_turns,) = play("Chat", ["echo"], harness__max_turns=3)
    (by_context,) = play("Chat", [LONG], context_limit=80)
    assert [e.ending for e in (by_tokens, by_turns, by_context)] == ["token_cap", "turn_cap", "context_limit"]
    assert all(e.truncated and e.reward == 0 for e in (by_tokens, by_turns, by_context))


def test_a_half_written_call_is_never_run(tmp_path):
    journal = tmp_path / "journal"
    (episode,) = play("Tools", [LONG], harness__max_turn_tokens=5, env__journal=str(journal))
    assert journal.read_text() == "close\n"
    assert (episode.turns[0].status, episode.turns[0].malformation) == ("malformed", "cut")


@pytest.mark.parametrize("limit", range(60, 80, 3))
def test_a_turn_gets_only_the_room_that_is_left(limit):
    sampler = Scripted(["echo there there"])
    (episode,) = play("Chat", sampler, context_limit=limit)
    assert all(len(request.context) + request.max_tokens == limit for request in sampler.requests)
    assert episode.ending == "context_limit" and len(episode.rows()[0].ids) <= limit


def test_long_output_is_shortened_with_a_marker():
    output = "hello" + " there" * 500 + " done"
    (episode,) = play("Chat", ["echo", "done"], env__answer=output, harness__max_observation_tokens=40)
    shown = episode.turns[1].observation[0].text
    assert shown.startswith("hello") and "tokens cut" in shown and shown.endswith("done")
    assert len(tokenizer_for("qwen2_5").encode(shown)) <= 42


def test_a_bad_call_is_answered_and_scored_and_repeats_are_capped():
    (recovered,) = play("Tools", ["shout", "echo", "echo hello", "", "done"])
    assert [turn.malformation for turn in recovered.turns] == [
        "unknown_tool",
        "bad_arguments",
        None,
        "no_call",
        None,
    ]
    assert recovered.turns[1].observation[0].text == "Reply with echo TEXT or done."
    assert recovered.reward == 1
    (stubborn,) = play("Tools", ["shout"])
    assert (stubborn.ending, len(stubborn.turns), stubborn.reward) == ("bad_actions", 3, 0)
