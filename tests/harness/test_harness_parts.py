"""Each part of the harness, with a scripted model, and all of them in training."""

import io
import json
import random
import sys

import pytest

from sapwood import InputError, Task, ToolCall
from sapwood.doctor import diagnose
from sapwood.harness.parts import formatter
from sapwood.harness.parts.guards import ask_at_the_terminal
from sapwood.harness.parts.lats import SearchNode, select_path
from sapwood.harness.parts.memory import split_into_chunks
from sapwood.harness.parts.rater import parse_rating
from sapwood.runs.folder import RunFolder
from sapwood.train import dry_run, evaluate, train
from tests.support.chat import ENVS, play, tokenizer_for
from tests.support.parts import PARTS, Reader, learns_from_examples
from tests.support.runs import largest_gap, metrics_of
from tests.support.server import serving

SAFE = {"env__name": f"{PARTS}:Safe"}
RECALL = {"env__name": "recall", "harness__examples": False, "harness__max_context_tokens": 700}


def saying(*replies, **asides):
    """The replies in turn as actions. An aside is known by a word of its instructions."""
    script = iter(replies)
    return Reader(
        lambda system, *_: next((v for k, v in asides.items() if k in system), None) or next(script)
    )


def purposes(episode):
    return "".join(turn.purpose[0] for turn in episode.turns)


def test_examples_and_observations_are_edited_and_framed_alike():
    frame = "{observation}\nGoal: {task}\nDone: {history}\nKeys: {actions}"
    harness = {
        "worked": [["Old safe.", "a", "typed a", "a"]],
        "observation_edits": [[r"typed (\w+)", r"<\1>"]],
    }
    play("", model := saying(*"bab"), **SAFE, harness=harness | {"observation_format": frame})
    for shown in (
        "Old safe.\nGoal: Old safe.<",
        "<a>\nGoal: Old safe.\nDone: a<|",
        "Type.\nGoal: A safe.\nKeys: a, b",
    ):
        assert shown in model.contexts[0]
    assert "<ba>\nGoal: A safe.\nDone: b, a\nKeys: a, b" in model.contexts[-1]


@pytest.mark.parametrize(("tool_format", "call"), [("line", "echo hi"), ("hermes", '{"text": "hi"}')])
def test_tools_are_described_anew_and_examples_take_the_models_format(tool_format, call):
    harness = {"tools": {"echo": "Shout it."}, "worked": [["go", "echo hi"]], "tool_format": tool_format}
    play("Tools", model := saying("x", "x", "x"), harness=harness)
    assert (
        "Shout it." in model.contexts[0] and "Say it" not in model.contexts[0] and call in model.contexts[0]
    )


def test_a_window_forgets_and_a_summary_stands_in():
    long = SAFE | {"env__code": "abbab", "harness__window": 2}
    (episode,) = play("", model := saying(*"abbab"), **long, harness__context="window")
    assert "A safe." in model.contexts[-1] and "typed abb<" in model.contexts[-1]
    assert "typed ab<" not in model.contexts[-1] and episode.solved
    (episode,) = play("", model := saying(*"abbab", Sum="it began ab"), **long, harness__context="summary")
    assert (
        purposes(episode) == "aaaasa" and "typed ab<" in model.contexts[4] and "abb" not in model.contexts[4]
    )
    assert "So far: it began ab" in model.contexts[-1] and "typed ab<" not in model.contexts[-1]
    assert episode.results == ["typed a", "typed ab", "typed abb", "typed abba", "", "typed abbab"]


def test_rows_hold_the_very_contexts_that_were_sampled_in():
    harness = {"plan_tokens": 5, "context": "summary", "window": 1, "search": "reflexion", "attempts": 2}
    (episode,) = play(
        "", model := saying(*"aaabab", plan="p", Sum="s", likely="0", wrong="r"), **SAFE, harness=harness
    )
    decode, rows = tokenizer_for("qwen2_5").decode, episode.rows()
    starts = [(row, at) for row in rows for at in row.sampled if at - 1 not in row.sampled]
    assert [decode(row.ids[:at]) for row, at in starts] == model.contexts
    assert episode.usage.calls == len(episode.turns) and episode.usage.reply_tokens == episode.reply_tokens


def test_a_retry_costs_no_turn_and_is_forgotten():
    limits = {"retries": 2, "max_turns": 3, "max_bad_actions": 1}
    (episode,) = play("", model := saying(*"bxxab"), **SAFE, harness=limits)
    assert episode.solved and "No such key" in model.contexts[3] and "No such key" not in model.contexts[4]
    assert play("", saying(*"xxx"), **SAFE, harness=limits)[0].ending == "bad_actions"


def test_a_plan_keeps_to_its_budget():
    (episode,) = play(
        "", model := saying(*"bab", plan="hello there again done"), **SAFE, harness__plan_tokens=2
    )
    assert purposes(episode) == "paaa" and "Your plan: hello there<" in model.contexts[-1]


def test_repeats_are_refused_or_not_offered():
    (in_place,) = play("Chat", saying("x", "x", "x", "done"), harness__repeats="not_in_place")
    assert [turn.status for turn in in_place.turns] == ["ok", "ok", "invalid", "ok"]
    (never,) = play("", saying(*"???"), **SAFE, harness={"repeats": "never", "allowed_actions": True})
    assert [turn.reply for turn in never.turns] == ["a", "b", "a"]  # the last for want of another


def test_reflexion_reads_its_failures_and_only_one_attempt_counts():
    harness = {"search": "reflexion", "feedback": "verifier"}
    (episode,) = play("", model := saying(*"aaabab", wrong="start with b"), **SAFE, harness=harness)
    assert purposes(episode) == "tttraaa" and episode.channels == {"success": 1, "keys": 3}
    system = model.contexts[-1].partition("<|im_end|>")[0]
    assert "a, a, a failed. start with b" in system and "typed aa" not in model.contexts[-1]


def test_a_reflection_quotes_no_bad_action():
    harness = {"search": "reflexion", "feedback": "verifier"}
    play("", model := saying(*"axaabab", wrong="oops"), **SAFE, harness=harness)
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


def test_without_the_verifier_a_search_goes_by_the_models_belief():
    script = iter("babaaa")
    fooled = Reader(
        lambda system, last, _: ("9" if "aaa" in last else "2") if "likely" in system else next(script)
    )
    (episode,) = play("", fooled, **SAFE, harness__search="best_of")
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
    assert [(one.ending, one.reward) for one in play("Chat", ["x", "done"], harness=harness)] == [
        ("guard", 0)
    ]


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
    often, seldom, rated = SearchNode(None, 0.5, 8), SearchNode(None, -0.5, 1), SearchNode(None, 0.9)
    root = SearchNode(None, 0, 9, [often, seldom, rated])
    assert [one.upper_bound(root) for one in root.children] == pytest.approx([1.2412, 1.5963, 0.9], abs=1e-4)
    assert select_path(root) == [root, seldom]
    for reward in (-1, 1, 1):
        rated.update(reward)
    assert rated.value == pytest.approx(1 / 3)


def test_guards_keep_text_from_the_model_and_actions_from_the_environment(tmp_path):
    guards = [
        {"on": "input", "pattern": r"\d{4}", "then": "redact"},
        {"on": "output", "pattern": "secret", "then": "redact", "message": r"\1"},
        {"on": "action", "function": f"{PARTS}:is_long", "message": "Too long."},
        {"on": "action", "pattern": "^quit", "then": "stop"},
    ]
    model, journal = saying("a secret", "far too long for it", "quit"), tmp_path / "journal"
    (episode,) = play(
        "Chat", model, env__answer="pin 1234", env__journal=str(journal), harness__guards=guards
    )
    assert journal.read_text() == "step a \\1\nclose\n" and (episode.ending, episode.reward) == ("guard", 0)
    assert episode.results[:2] == ["pin [redacted]", "Too long."] and "1234" not in "".join(model.contexts)


@pytest.mark.parametrize(
    "guard",
    [{"on": "action", "function": f"{PARTS}:breaks"}, {"on": "input", "pattern": "hello", "then": "stop"}],
)
def test_a_guard_that_fails_or_stops_at_once_lets_nothing_through(guard, tmp_path):
    (episode,) = play("Chat", ["done"], env__journal=str(journal := tmp_path / "j"), harness__guards=[guard])
    assert (episode.score, episode.failure.part) == (None, "harness") and "step" not in journal.read_text()


@pytest.mark.parametrize(("approver", "steps"), [("only_hello", ["echo hello", "done"]), ("vague", ["done"])])
def test_a_marked_tool_runs_only_after_a_clear_yes(approver, steps, tmp_path):
    harness = {"approve": ["echo"], "approver": f"{PARTS}:{approver}", "tool_format": "line"}
    play("Tools", ["echo there", "echo hello", "done"], env__journal=str(tmp_path / "j"), harness=harness)
    assert (tmp_path / "j").read_text().splitlines()[:-1] == [f"step {step}" for step in steps]


def test_the_terminal_shows_a_call_as_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Y\n\n"))
    call, task = ToolCall("echo", {"text": "\x1b[2J"}), Task("t", {})
    assert [ask_at_the_terminal(call, task) for _ in range(3)] == [True, False, False]
    assert "\x1b" not in capsys.readouterr().err


def test_code_runs_in_the_sandbox(tmp_path):
    (secret := tmp_path / "secret").touch()
    code = f"import os\nprint(end='noise')\nedit = lambda t: t.upper() + str(os.path.exists('{secret}'))"
    assert play("Chat", ["x", "done"], harness__code=code)[0].results[0] == "AGAINFalse"


@pytest.mark.parametrize(
    "harness",
    [
        {"code": "def edit(text):\n    while 'aaa' in text: pass\n    return text"},
        {"observation_edits": [[r"(a|aa)+\1b$", ""]]},
    ],
)
def test_an_edit_that_does_not_end_costs_only_its_episode(harness, monkeypatch):
    monkeypatch.setattr(formatter, "TIMEOUT_SECONDS", 1.0)
    (episode,) = play("Chat", ["x"], env__answer="a" * 80 + "bc", harness=harness, rollout__retries=0)
    assert episode.failure.part == "harness"


@pytest.mark.parametrize(
    ("harness", "message"),
    [
        ({"observation_format": "{observation} {goal}"}, "no field goal"),
        ({"observation_format": "{task}"}, "would hide"),
        ({"observation_edits": [["(", ""]]}, "no regular expression"),
        ({"observation_edits": [["a", r"\2"]]}, "observation_edits"),
        ({"observation_edits": [["(a{999}){999}", ""]]}, "counted repeats"),
        ({"worked": [["a question"]]}, "in pairs"),
        ({"tools": {"serch": "x"}}, "Did you mean search"),
        ({"approve": ["answer"]}, "at the terminal, and there is none"),
        ({"guards": [{"on": "input", "patern": "x"}]}, "Did you mean pattern"),
        ({"guards": [{"on": "input", "function": f"{PARTS}:vague"}]}, r"function of \(text\)"),
        ({"approve": ["answer"], "search": "lats"}, "irreversible tool answer"),
        ({"code": "def edit(text): return 1 / 0"}, "ZeroDivisionError"),
        ({"memory": "rewrite", "max_context_tokens": 100}, "lower harness.chunk_tokens"),
    ],
)
def test_a_bad_part_is_refused_before_any_work(harness, message):
    with pytest.raises(InputError, match=message):
        dry_run("quickstart", overrides={"harness": harness})


def test_chunks_lose_nothing_and_keep_their_limit():
    class ModelClient:
        count = staticmethod(len)

    rng = random.Random(0)
    for _ in range(200):
        text, limit = "".join(rng.choices("abcdefgh .\n", k=rng.randrange(200))), rng.randint(1, 30)
        made = split_into_chunks(text, limit, ModelClient)
        assert "".join("".join(made).split()) == "".join(text.split())
        assert all(0 < len(chunk) <= limit for chunk in made)


def perfect_reader(system, last, _):
    lines = last.replace("Memory: ", "").splitlines()
    if "Rewrite" in system:
        name = lines[0].split()[-2]
        return ["-", *(line for line in lines if line.startswith(f"{name} lives"))][-1]
    if "Keep a memory" in system:
        stale = [line[0] for line in lines[:-1] if line.split()[1] == lines[-1].split()[1]]
        return "noop" if "lives" not in lines[-1] else f"update {stale[0]}" if stale else "add"
    return ["?", *(line.split()[-1] for line in lines if line.startswith(f"{lines[-1].split()[-2]} lives"))][
        -1
    ]


@pytest.mark.parametrize(("memory", "is_enough"), [("window", False), ("rewrite", True), ("bank", True)])
def test_a_memory_reaches_where_a_window_does_not(memory, is_enough):
    harness = {"memory": memory, "chunk_tokens": 200, "memory_tokens": 40, "bank_size": 4}
    episodes = play("", Reader(perfect_reader), count=6, **RECALL, env__lines=200, harness=harness)
    assert all(episode.solved for episode in episodes) == is_enough
    assert all(episode.ending == "done" for episode in episodes)


def test_the_banks_operations():
    operations = ["add", "add: one", "add two", "add three", "update 9", "hm", "delete 1", "update 2: four"]
    harness = {"memory": "bank", "bank_size": 3, "chunk_tokens": 99}
    (episode,) = play("", saying(*operations, "Rome"), **RECALL, env__lines=8, harness=harness)
    assert episode.actions[0].seen.startswith("two\nfour\nWhere")
    assert [turn.status for turn in episode.turns].count("invalid") == 2


@pytest.mark.parametrize(
    ("harness", "algorithm"),
    [
        ({"search": "lats", "attempts": 2, "branches": 2, "context": "window", "retries": 1}, "grpo"),
        ({"plan_tokens": 3, "context": "summary", "max_turns": 3}, "tree_grpo"),
        ({"memory": "rewrite", "memory_tokens": 3, "worked": [["a", "b"]], "search": "reflexion"}, "gigpo"),
    ],
)
def test_parts_combine_in_training(recipe, tmp_path, harness, algorithm):
    changes = {"steps": 1, "eval.tasks": 1, "algorithm.name": algorithm, "algorithm.group_size": 4}
    train(
        recipe,
        out=tmp_path / "run",
        overrides=changes | {"harness": harness | {"window": 1, "aside_tokens": 3}},
    )
    assert largest_gap(tmp_path / "run") < 1e-3 and metrics_of(tmp_path / "run")[0]["grad_norm"] > 0
    assert {turn.purpose for one in RunFolder(tmp_path / "run").episodes(1) for turn in one.turns} > {
        "action"
    }


def test_one_role_can_be_trained_alone(recipe, tmp_path):
    changes = {"steps": 1, "eval.tasks": 0, "harness.plan_tokens": 3, "reward.only_for": ["plan"]}
    train(recipe, out=tmp_path / "run", overrides=changes)
    lines = RunFolder(tmp_path / "run").episodes_path(1).read_text().splitlines()
    plans, *actions = zip(*(json.loads(line)["advantages"] for line in lines), strict=True)
    assert any(plans) and not any(map(any, actions))


def test_a_demonstration_is_cut_to_the_window(recipe, tmp_path):
    harness = {"context": "window", "window": 1, "max_turns": 3}
    changes = {"steps": 1, "eval.tasks": 0, "env.name": f"{PARTS}:Safe", "algorithm.name": "sft"}
    train(recipe, out=tmp_path / "run", overrides=changes | {"harness": harness})
    last = tokenizer_for("qwen2_5").decode(RunFolder(tmp_path / "run").episodes(1)[0].rows()[-1].ids)
    assert "typed ba<" in last and "typed b<" not in last


def test_the_spread_of_harnesses_reaches_the_doctor(tmp_path):
    harnesses = {"taught": {"worked": [["train-0", "0"]] * 3}, "terse": {"instructions": "Go."}}
    with serving(learns_from_examples) as server:
        changes = {"model.url": server.url, "env.name": f"{PARTS}:Doubling", "eval.harnesses": harnesses}
        report = evaluate(ENVS.with_name("bare.toml"), overrides=changes, out=tmp_path / "e")
    assert report.spread == pytest.approx(0.6) and report.harnesses["terse"].gain.mean == 0
    (finding,) = (one for one in diagnose(tmp_path / "e").findings if one.id == "harness_sensitivity")
    assert "taught solves 60 points" in finding.evidence
