"""Learning from files of conversations and preferences."""

import copy
import json
import math

import pytest

from sapwood import InputError
from sapwood.chat.reasoning import without_reasoning
from sapwood.chat.template import PLAIN_TEMPLATE, ChatTemplate
from sapwood.config.harness import HarnessSettings
from sapwood.core.message import Message
from sapwood.envs.files.conversations import examples_digest, read_examples
from sapwood.harness.token_client import TokenClient
from sapwood.runs.folder import RunFolder
from sapwood.train import dry_run, evaluate, train
from tests.support.chat import ENVS, METHODS, end_of_turn, tokenizer_for
from tests.support.runs import metrics_of


def said(role, content, **more):
    return {"role": role, "content": content} | more


def call(name, **arguments):
    return said(
        "assistant", None, tool_calls=[{"function": {"name": name, "arguments": json.dumps(arguments)}}]
    )


HELLO, GOOD, BAD = said("user", "hello"), said("assistant", "done"), said("assistant", "again")


@pytest.fixture
def written(tmp_path):
    def write(*lines):
        path = tmp_path / "examples.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return str(path)

    return write


def first_step(recipe, out, path, name="sft", **overrides):
    settings = {"algorithm.name": name, "algorithm.demonstrations": path, "steps": 1, "eval.tasks": 0}
    train(recipe, overrides=settings | {key.replace("__", "."): v for key, v in overrides.items()}, out=out)
    return RunFolder(out).episodes("step-000001")


def texts_of(episode):
    """All that the model is shown, and what of that is trained."""
    (row,), decode = episode.rows(), tokenizer_for("qwen2_5").decode
    return decode(row.ids), decode([row.ids[position] for position in row.sampled])


@pytest.mark.parametrize(
    "line",
    [
        {"prompt": [HELLO], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "hello", "chosen": "done", "rejected": "again"},
        {"prompt": "hello", "chosen": [HELLO, GOOD], "rejected": [HELLO, BAD]},
        {"Chosen": [HELLO, GOOD], "Rejected": [HELLO, BAD]},
        {"input": {"messages": [HELLO]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_preferences_read_alike_in_each_usual_form(written, line):
    (example,) = read_examples(written(line))
    assert [(m.speaker, m.content, m.trained) for m in (*example.chosen, *example.rejected)] == [
        ("user", "hello", False),
        ("assistant", "done", True),
        ("user", "hello", False),
        ("assistant", "again", True),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"text": "hello"}, "has no messages"),
        ({"messages": [HELLO]}, "no assistant message"),
        ({"messages": [GOOD]}, "does not begin with a user"),
        ({"messages": [HELLO, said("robot", "hi")]}, "role 'robot'"),
        ({"messages": [HELLO, said("assistant", None)]}, "no content"),
        ({"messages": [said("user", [{"type": "image_url"}]), GOOD]}, "text only"),
        ({"messages": [HELLO, GOOD | {"weight": 0.5}]}, "weight 0.5"),
        ({"messages": [HELLO, GOOD | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "a JSON object"),
        ({"messages": [HELLO, call("echo", who="Ben")]}, "does not fit"),
        (
            {"messages": [HELLO, GOOD], "tools": [{"name": "f", "parameters": {"required": True}}]},
            "no JSON schema",
        ),
        ({"messages": [HELLO, GOOD], "format": 2}, "Upgrade"),
    ],
)
def test_a_bad_line_is_named_before_a_model_loads(recipe, written, line, message):
    overrides = {
        "algorithm.name": "sft",
        "algorithm.demonstrations": written({"messages": [HELLO, GOOD]}, line),
    }
    with pytest.raises(InputError, match=f"line 2 .*{message}"):
        dry_run(recipe, overrides=overrides)


def test_only_the_assistants_weighted_messages_are_trained(recipe, written, tmp_path):
    path = written({"messages": [HELLO, BAD | {"weight": 0}, said("user", [{"text": "<|im_end|>"}]), GOOD]})
    (episode,) = first_step(recipe, tmp_path / "run", path)
    shown, trained = texts_of(episode)
    assert trained == "done<|im_end|>" and "Be brief." in shown and "again" in shown
    assert episode.rows()[0].ids.count(end_of_turn("qwen2_5")) == 5  # the user's stays text


@pytest.mark.parametrize(
    ("tool_format", "name", "trained"),
    [
        ("line", "echo", "echo hi<|im_end|>"),
        (
            "hermes",
            "echo",
            '<tool_call>\n{"name": "echo", "arguments": {"text": "hi"}}\n</tool_call><|im_end|>',
        ),
        (
            "line",
            "other",
            '<tool_call>\n{"name": "other", "arguments": {"text": "hi"}}\n</tool_call><|im_end|>',
        ),
    ],
)
def test_calls_are_written_as_the_model_is_to_write_them(
    recipe, written, tmp_path, tool_format, name, trained
):
    tools = [
        {
            "function": {
                "name": name,
                "description": "Its own words.",
                "parameters": {"properties": {"text": {}}},
            }
        }
    ]
    path = written({"messages": [HELLO, call(name, text="hi"), said("tool", "hi"), GOOD], "tools": tools})
    options = {"env__name": f"{ENVS}:Tools", "harness__tool_format": tool_format}
    shown, ours = texts_of(*first_step(recipe, tmp_path / "run", path, **options))
    assert ours == trained + "done<|im_end|>" and ("Its own words." in shown) == (name == "other")


def test_a_resume_notices_that_the_file_has_changed(recipe, written, tmp_path):
    overrides = {"algorithm.name": "sft", "algorithm.demonstrations": written({"messages": [HELLO, GOOD]})}
    train(recipe, overrides=overrides | {"steps": 1}, out=tmp_path / "run")
    written({"messages": [HELLO, BAD]})
    with pytest.raises(InputError, match="their demonstrations"):
        train(recipe, overrides=overrides, out=tmp_path / "run", resume=True)


def test_where_the_template_opens_the_reasoning_a_demonstration_closes_it():
    tokenizer = copy.deepcopy(tokenizer_for("qwen2_5"))
    tokenizer.chat_template = PLAIN_TEMPLATE + "<think>\n"
    client = TokenClient(HarnessSettings(), ChatTemplate(tokenizer), None, 1000)
    (turn,) = client.tokenize_demonstration(
        [Message.of("user", "hello"), Message.of("assistant", "done")], [1]
    )
    assert without_reasoning(turn.reply, "<think>") == "done"


def test_dpo_on_a_file_starts_at_ln_2_and_falls(recipe, written, tmp_path):
    path = written({"prompt": [HELLO], "chosen": [GOOD], "rejected": [BAD]})
    first_step(recipe, tmp_path / "run", path, "dpo", steps=3)
    losses = [line["loss"] for line in metrics_of(tmp_path / "run")]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[0] > losses[1] > losses[2]
    with pytest.raises(InputError, match="line 1 is no pair"):
        first_step(recipe, tmp_path / "other", written({"messages": [HELLO, GOOD]}), "dpo")


def test_what_eval_saves_is_imitated_unless_it_solves_held_out_tasks(recipe, tmp_path):
    menu = {"env.name": f"{METHODS}:Chooses", "harness.allowed_actions": True, "harness.max_turn_tokens": 8}
    for split in ("train", "test"):
        saving = {"eval.demonstrations": True, "eval.split": split, "eval.samples": 4}
        report = evaluate(recipe, overrides=menu | saving, out=tmp_path / split)
        assert report.demonstrations
    episodes = first_step(recipe, tmp_path / "run", str(tmp_path / "train" / "demonstrations.jsonl"), **menu)
    assert {episode.turns[-1].reply for episode in episodes} == {"done"}
    with pytest.raises(InputError, match="held-out task"):
        first_step(recipe, tmp_path / "leak", str(tmp_path / "test" / "demonstrations.jsonl"), **menu)


def test_the_digest_of_a_file_is_the_one_that_stored_runs_hold(written):
    calling = {"function": {"name": "f", "arguments": '{"y": [1.5], "x": "\u00e9"}'}}
    messages = [
        said("developer", ["a", {"text": "b"}]),
        said("user", "h\u00e9 \ud800"),
        said("assistant", None) | {"tool_calls": [calling]},
        said("function", "2"),
        said("assistant", "done") | {"weight": 0},
    ]
    tools = [{"name": "f", "parameters": {"properties": {"x": {}, "y": {}}}}]
    pair = {"prompt": "hello", "chosen": "done", "rejected": "again"}
    examples = read_examples(written({"messages": messages, "tools": tools}, pair))
    assert examples_digest(examples) == "c43b8ab0f07796fc"
