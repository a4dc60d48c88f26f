"""`harness.search`: best of N, Reflexion and LATS, with a scripted model."""

import pytest

from sapwood.harness.parts.lats import SearchNode, select_path
from sapwood.harness.parts.rater import parse_rating
from tests.support.chat import play
from tests.support.parts import PARTS, SAFE, Reader, purposes, saying


def test_reflexion_reads_its_failures_and_only_one_attempt_counts():
    harness = {"search": "reflexion", "feedback": "verifier"}
    model = saying(*"aaabab", wrong="start with b")
    (episode,) = play("", model, **SAFE, harness=harness)
    assert purposes(episode) == "tttraaa" and episode.channels == {"success": 1, "keys": 3}
    system = model.contexts[-1].partition("<|im_end|>")[0]
    assert "a, a, a failed. start with b" in system and "typed aa" not in model.contexts[-1]


def test_a_reflection_quotes_no_bad_action():
    harness = {"search": "reflexion", "feedback": "verifier"}
    model = saying(*"axaabab", wrong="oops")
    play("", model, **SAFE, harness=harness)
    assert "noted: a, a, a failed. oops" in model.contexts[-1]


@pytest.mark.parametrize(
    ("reply", "ninths"),
    [
        ("On a scale from 0 to 9, I say 8.", 8),
        ("3/9", 3),
        ("0", 0),
        ("10 out of 10", 9),
        ("7, for 2 reasons", 7),
    ],
)
def test_a_rating_is_read_apart_from_its_scale(reply, ninths):
    assert parse_rating(reply) == ninths / 9


def test_a_rating_without_a_digit_is_invalid_and_told_once(caplog):
    harness = {"search": "best_of", "attempts": 2}
    (episode,) = play("", saying(*"aaabab", likely="fine"), **SAFE, harness=harness)
    assert [turn.status for turn in episode.turns if turn.purpose == "rating"] == ["invalid"] * 2
    assert caplog.text.count("no digit") == 1


def test_without_the_verifier_a_search_goes_by_the_models_rating():
    script = iter("babaaa")

    def overrates_the_wrong_code(system, last, _):
        if "likely" not in system:
            return next(script)
        return "9" if "aaa" in last else "2"

    (episode,) = play("", Reader(overrates_the_wrong_code), **SAFE, harness__search="best_of")
    assert purposes(episode) == "tttraaar" and not episode.solved


def test_the_score_goes_with_the_last_action():
    (episode,) = play("", saying(*"babaaa", likely="3"), **SAFE, harness={"search": "best_of", "attempts": 2})
    assert purposes(episode) == "aaartttr" and episode.turn_rewards == [1, 1, 2, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("search", ["best_of", "lats"])
def test_a_guard_stops_a_search(search):
    harness = {
        "search": search,
        "feedback": "verifier",
        "guards": [{"on": "output", "pattern": "x", "then": "stop"}],
    }
    (episode,) = play("Chat", ["x", "done"], harness=harness)
    assert (episode.ending, episode.reward) == ("guard", 0)


def test_no_attempt_begins_past_the_budget():
    harness = {"search": "best_of", "feedback": "verifier", "search_tokens": 1}
    assert purposes(play("", saying(*"aaa"), **SAFE, harness=harness)[0]) == "aaa"
    budget = play("", saying(*"aaa"), **SAFE)[0].usage.tokens + 1  # which the reflection passes
    harness |= {"search": "reflexion", "search_tokens": budget}
    assert purposes(play("", saying(*"aaa", wrong="oops"), **SAFE, harness=harness)[0]) == "aaar"


def test_lats_starts_a_new_tree_when_all_its_free_draws_were_alike():
    harness = {"search": "lats", "feedback": "verifier", "branches": 2}
    model = saying(*"aab", wrong="oops")
    assert play("", model, **SAFE, env__code="b", harness=harness)[0].solved


@pytest.mark.parametrize("env", ["Safe", "SavedSafe"])
@pytest.mark.parametrize("code", ["bab", "abb", "ccc"])
def test_lats_finds_any_code_or_exhausts_the_tree(env, code):
    harness = {
        "search": "lats",
        "feedback": "verifier",
        "attempts": 50,
        "branches": 2,
        "allowed_actions": True,
    }
    harness |= {"max_turns": 3}
    (episode,) = play(
        "", Reader(lambda *_: "hm"), env__name=f"{PARTS}:{env}", env__code=code, harness=harness
    )
    assert episode.solved == (code != "ccc") and len(episode.actions) == 3
    assert not episode.solved or "".join(turn.reply for turn in episode.actions) == code
    assert episode.solved or sum(turn.purpose == "reflection" for turn in episode.turns) == 6  # 7 inner nodes


def test_lats_descends_by_the_upper_bound():
    often = SearchNode(None, value=0.5, visits=8)
    seldom = SearchNode(None, value=-0.5, visits=1)
    rated = SearchNode(None, value=0.9)
    root = SearchNode(None, value=0, visits=9, children=[often, seldom, rated])
    bounds = [child.upper_bound(root) for child in root.children]
    assert bounds == pytest.approx([1.2412, 1.5963, 0.9], abs=1e-4)
    assert select_path(root) == [root, seldom]
    for reward in (-1, 1, 1):
        rated.update(reward)
    assert rated.value == pytest.approx(1 / 3)
