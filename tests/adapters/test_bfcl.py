"""The Berkeley Function Calling Leaderboard, with its real package."""

import functools
import json
import random

import pytest
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker

from sapwood import Action, ToolCall
from sapwood.adapters.bfcl import Bfcl
from sapwood.adapters.bfcl.package import entries, read_call
from sapwood.chat.calls import HermesFormat
from sapwood.runs.folder import RunFolder
from sapwood.train import evaluate, train
from tests.support.chat import tokenizer_for
from tests.support.models import plain_model
from tests.support.runs import metrics_of
from tests.support.scoring import score_actions
from tests.support.server import serving


def as_action(move):
    """A call goes through the format that a model would write it in."""
    if not isinstance(move, ToolCall):
        return Action(move)
    calls = bfcl_calls().parse(bfcl_calls().write(move))
    return Action("", calls)


@functools.cache
def bfcl_calls():
    return HermesFormat(Bfcl().tools)


@pytest.fixture(scope="module")
def bfcl():
    env = Bfcl()
    return env, {task.id: task for task in env.tasks()}


def test_bfcls_references_pass_all_800_tasks_and_doing_nothing_passes_none(bfcl):
    env, tasks = bfcl
    assert len(tasks) == 800
    for task in tasks.values():
        assert score_actions(env, task, map(as_action, env.reference(task))).success == 1, task.id
        assert score_actions(env, task, [Action("No.")] * len(task.data["requests"])).success == 0, task.id
        assert task.split == tasks[f"multi_turn_base_{task.id.rpartition('_')[2]}"].split


def test_bfcl_scores_changed_solutions_as_the_packages_own_checker_does(bfcl):
    env, tasks = bfcl
    rng = random.Random(0)
    verdicts = []
    for entry, references in rng.sample([*entries("base"), *entries("miss_param")], 100):
        turns = [list(calls) for calls in references]
        turn = rng.choice(turns)
        extra_call = rng.choice([call for calls in references for call in calls])
        change = rng.choice(["add", "shuffle", "drop"])
        if change == "add":
            turn.append(extra_call)
        elif change == "shuffle":
            rng.shuffle(turn)
        elif turn:
            turn.pop()
        theirs = multi_turn_checker(
            [[[call] for call in calls] for calls in turns], references, entry, "", "test"
        )
        actions = [as_action(move) for calls in turns for move in (*map(read_call, calls), "Done.")]
        assert score_actions(env, tasks[entry["id"]], actions).success == theirs["valid"], entry["id"]
        verdicts.append(theirs["valid"])
    assert 20 < sum(verdicts) < 80


def test_bfcl_takes_arguments_as_data_and_only_for_the_tasks_tools(bfcl, tmp_path):
    env, tasks = bfcl
    env.reset(
        next(t for t in tasks.values() if set(t.data["services"]) == {"GorillaFileSystem", "MathAPI"}), 0
    )
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    assert json.loads(env.step(as_action(ToolCall("echo", {"content": code}))).observation[0]) == {
        "terminal_output": code
    }
    refused = [
        ("_load_scenario", {"scenario": {}}),
        ("post_tweet", {}),
        ("power", {"base": 9, "exponent": 10**9}),
    ]
    assert [env.step(Action("", (ToolCall(*call),))).status for call in refused] == ["invalid"] * 3
    assert not (tmp_path / "ran").exists()


def test_a_task_shows_only_its_own_tools_and_a_withheld_one_later(tmp_path):
    splits = tmp_path / "splits.json"
    splits.write_text('{"format": 1, "ids": {"test": ["multi_turn_miss_func_1"]}}')
    replies = iter(
        [{"tool_calls": [{"id": "1", "type": "function", "function": {"name": "x", "arguments": "{}"}}]}]
    )
    with serving(lambda request: next(replies, "No.") if len(request["tools"]) < 99 else "Hi") as seen:
        env = {"name": "bfcl", "categories": ["miss_func"], "splits": str(splits)}
        evaluate(
            "seal",
            overrides={
                "env.name": "bfcl",
                "env": env,
                "harness.max_turns": 6,
                "model": {"name": "m", "url": seen.url},
            },
            out=tmp_path / "eval",
        )
    names = {tool["function"]["name"] for tool in seen.requests[-1]["tools"]}
    assert "cd" in names and not names & {"mv", "post_tweet"}
    turns = RunFolder(tmp_path / "eval").episodes("model")[0].turns
    assert " cd " in turns[1].seen and " mv " not in turns[1].seen and '"name": "mv"' in turns[3].seen


def test_seal_trains_on_bfcl(bfcl, tmp_path):
    tokenizer = tokenizer_for("qwen2_5")
    name = next(task.id for task in bfcl[1].values() if task.data["services"] == ["GorillaFileSystem"])
    plain_model("llama", vocab_size=len(tokenizer), max_position_embeddings=16384).save_pretrained(
        tmp_path / "m"
    )
    tokenizer.save_pretrained(tmp_path / "m")
    splits = tmp_path / "splits.json"
    splits.write_text(json.dumps({"format": 1, "ids": {"train": [name]}}))
    short = {tool.name: "" for tool in bfcl[0].tools}  # as this model reads a byte at a time
    settings = {"env.name": "bfcl", "env.splits": str(splits), "model.name": str(tmp_path / "m"), "steps": 1}
    settings |= {"eval.tasks": 0, "algorithm.tasks_per_step": 1, "algorithm.group_size": 2}
    train(
        "seal",
        overrides=settings
        | {"harness.tool_format": "line", "harness.max_turn_tokens": 2, "harness.tools": short},
        out=tmp_path / "run",
    )
    assert metrics_of(tmp_path / "run")[0]["labels/empty_turn_model_response"] == 1
    prompt = RunFolder(tmp_path / "run").episodes(1)[0].turns[0].observation[0].text
    assert "cd requires folder" in prompt and "post_tweet" not in prompt
