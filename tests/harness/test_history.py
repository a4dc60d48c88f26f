"""What the model is shown of its attempt: windows, summaries, plans, retries and repeats."""

from tests.support.chat import play, tokenizer_for
from tests.support.parts import SAFE, purposes, saying


def test_a_window_forgets_and_a_summary_stands_in():
    long = SAFE | {"env__code": "abbab", "harness__window": 2}
    model = saying(*"abbab")
    (episode,) = play("", model, **long, harness__context="window")
    assert "A safe." in model.contexts[-1] and "typed abb<" in model.contexts[-1]
    assert "typed ab<" not in model.contexts[-1] and episode.solved
    model = saying(*"abbab", Sum="it began ab")
    (episode,) = play("", model, **long, harness__context="summary")
    assert (
        purposes(episode) == "aaaasa" and "typed ab<" in model.contexts[4] and "abb" not in model.contexts[4]
    )
    assert "So far: it began ab" in model.contexts[-1] and "typed ab<" not in model.contexts[-1]
    assert episode.results == ["typed a", "typed ab", "typed abb", "typed abba", "", "typed abbab"]


def test_rows_hold_the_very_contexts_that_were_sampled_in():
    harness = {"plan_tokens": 5, "context": "summary", "window": 1, "search": "reflexion", "attempts": 2}
    model = saying(*"aaabab", plan="p", Sum="s", likely="0", wrong="r")
    (episode,) = play("", model, **SAFE, harness=harness)
    decode = tokenizer_for("qwen2_5").decode
    rows = episode.rows()
    starts = [(row, at) for row in rows for at in row.sampled if at - 1 not in row.sampled]
    assert [decode(row.ids[:at]) for row, at in starts] == model.contexts
    assert episode.usage.calls == len(episode.turns) and episode.usage.reply_tokens == episode.reply_tokens


def test_a_retry_costs_no_turn_and_is_forgotten():
    limits = {"retries": 2, "max_turns": 3, "max_bad_actions": 1}
    model = saying(*"bxxab")
    (episode,) = play("", model, **SAFE, harness=limits)
    assert episode.solved and "No such key" in model.contexts[3] and "No such key" not in model.contexts[4]
    assert play("", saying(*"xxx"), **SAFE, harness=limits)[0].ending == "bad_actions"


def test_a_plan_keeps_to_its_budget():
    model = saying(*"bab", plan="hello there again done")
    (episode,) = play("", model, **SAFE, harness__plan_tokens=2)
    assert purposes(episode) == "paaa" and "Your plan: hello there<" in model.contexts[-1]


def test_repeats_are_refused_or_not_offered():
    (in_place,) = play("Chat", saying("x", "x", "x", "done"), harness__repeats="not_in_place")
    assert [turn.status for turn in in_place.turns] == ["ok", "ok", "invalid", "ok"]
    (never,) = play("", saying(*"???"), **SAFE, harness={"repeats": "never", "allowed_actions": True})
    assert [turn.reply for turn in never.turns] == ["a", "b", "a"]  # the last for want of another
