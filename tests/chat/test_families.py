"""Each family's own conversation, on the real templates that the `trl` package ships."""

import asyncio
import json
import logging
from dataclasses import replace

import pytest
import transformers

from benchmarks.models import tool_calls
from benchmarks.models.templates import FAMILIES, tokenizer_for
from benchmarks.models.tool_calls import (
    ANSWER,
    BOOKING,
    FAREWELL,
    WEATHER,
    ScriptedSampler,
    Trip,
    faults,
    play,
)
from sapwood import InputError
from sapwood.algorithms.demonstrations import as_turns
from sapwood.chat import native
from sapwood.chat.calls import FORMATS
from sapwood.chat.models import NoAnswer
from sapwood.chat.reasoning import is_thinking, split_reasoning, without_reasoning
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.config.models import ModelSettings
from sapwood.core.message import Message
from sapwood.envs.files.conversations import ExampleMessage
from sapwood.model.helper import LocalHelper
from sapwood.rollout.tool_formats import log_tool_formats
from sapwood.runs.demonstrations import demonstration_lines
from sapwood.train import train

TOOLS = FORMATS["hermes"](Trip.tools).schemas()
GPT_OSS = FAMILIES["gpt_oss"]
GEMMA = FAMILIES["gemma4"]
# As gpt-oss samples them, which is not as its template writes them.
ANALYSIS = "<|channel|>analysis<|message|>Think.<|end|><|start|>assistant"
SAMPLED_CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'
FINAL = "<|channel|>final<|message|>"

quick_for_two = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("gpt_oss", "gemma4") else pytest.mark.integration)
        for name in FAMILIES
    ],
)


def variant(name, template, **changes):
    return replace(FAMILIES[name], template=template, **changes)


def played(family, replies, **settings):
    """The episode, its harness, and the text of each context."""
    tokenizer = tokenizer_for(family)
    sampler = ScriptedSampler([tokenizer.encode(reply) for reply in replies])
    episode, harness = play(family, sampler, **{"max_turns": len(replies)} | settings)
    return episode, harness, [tokenizer.decode(context) for context in sampler.contexts]


def expected_for(family):
    _, harness = play(family, ScriptedSampler([[0]]))
    return harness, list(tool_calls.expected_turns(family, harness))


def to_imitate(messages):
    return [ExampleMessage(**message, trained=message["role"] == "assistant") for message in messages]


def template_for(family):
    return ChatTemplate(tokenizer_for(family), options=family.options, tools=TOOLS)


@quick_for_two
def test_an_episode_round_trips(name):
    assert tool_calls.round_trips(name)


@pytest.mark.integration
@pytest.mark.parametrize(
    "family",
    [
        variant("llama", "llama3_2"),
        variant("qwen3", "qwen3_8"),
        variant("qwen3", "qwen3_5_nothink", reasons=False),
        variant("qwen3", "qwen3_coder_v2", reasons=False),
        variant("qwen3", "nemotron_3_nano"),
        variant("gemma4", "gemma4"),
        variant("mistral", "mistral_large_4"),
        variant("glm4_moe", "glm4_7"),
        variant("glm4_moe", "glm5_3"),
        variant("deepseek_v3", "deepseekv3_v5"),
        variant("deepseek_v3", "deepseekv4_1_flash", reasons=True, arguments_as_json=False),
        variant("lfm2", "lfm2_v2", reasons=False),
    ],
    ids=lambda family: family.template,
)
def test_so_does_one_with_another_of_the_templates(family):
    assert faults(family) == []


@pytest.mark.parametrize("settings", [{"tool_format": "hermes"}, {"earlier_reasoning": "drop"}])
def test_a_round_trip_can_fail(settings):
    assert "a context is not the template's" in faults(FAMILIES["glm4_moe"], **settings)


@pytest.mark.integration
@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "qwen3_5", "gpt_oss", "gemma4", "glm4_moe", "deepseek_v3"]
)
def test_transformers_reads_the_calls_that_we_write(name):
    from trl.chat_template_utils import add_response_schema  # slow to import

    family = FAMILIES[name]
    tokenizer = add_response_schema(tokenizer_for.__wrapped__(family))
    template = template_for(family)
    prompt = template.render([Message.of("user", "Hello")])
    ids = template.encode_reply(template.conventions.calls.write(BOOKING), template.prefill_of(prompt))
    (call,) = tokenizer.parse_response(tokenizer.decode(ids), prefix=prompt, tools=TOOLS)["tool_calls"]
    assert call["function"] == vars(BOOKING)


def test_gpt_oss_is_shown_its_calls_as_the_template_writes_them():
    replies = [f"{ANALYSIS}{SAMPLED_CALL}<|call|>", f"{ANALYSIS}{FINAL}{ANSWER}<|return|>"]
    episode, _, contexts = played(GPT_OSS, [*replies, f"{FINAL}{FAREWELL}<|return|>"])
    call = ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'
    assert contexts[1].startswith(f"{contexts[0]}{ANALYSIS}{call}<|start|>functions.weather to=assistant")
    assert "Think." not in contexts[2]
    first = episode.rows()[0]
    assert tokenizer_for(GPT_OSS).decode([first.ids[position] for position in first.sampled]) == replies[0]
    assert episode.solved


@quick_for_two
def test_kept_reasoning_makes_one_row_with_the_same_results(name):
    family = FAMILIES[name]
    _, expected = expected_for(family)
    sampler = ScriptedSampler([turn.reply for turn in expected])
    episode, _ = play(family, sampler, earlier_reasoning="keep")
    assert sampler.contexts[:2] == [turn.context for turn in expected[:2]]
    assert len(episode.rows()) == 1 and episode.solved
    assert "<|return|><|end|>" not in tokenizer_for(family).decode(sampler.contexts[-1])


@quick_for_two
def test_dropped_reasoning_leaves_the_calls(name):
    family = FAMILIES[name]
    _, expected = expected_for(family)
    sampler = ScriptedSampler([turn.reply for turn in expected])
    episode, _ = play(family, sampler, earlier_reasoning="drop")
    context = tokenizer_for(family).decode(sampler.contexts[2])
    assert "This is step" not in context and context.count("Zo") == 2 and episode.solved


@quick_for_two
def test_the_model_is_told_of_a_bad_call_and_may_reply_with_nothing(name):
    family = FAMILIES[name]
    own = template_for(family).conventions
    call = own.calls.write(WEATHER[0])
    texts = [call[:-2], call.replace("weather", "whether"), call.replace("Oslo", "\\ud800"), ""]
    replies = [own.reasoning.write("Hm.", text) + family.end_of_calls for text in texts]
    episode, _, contexts = played(family, [*replies, family.end_of_answer, family.end_of_answer])
    assert [turn.malformation for turn in episode.turns[:3]] == ["bad_json", "unknown_tool", None]
    assert json.dumps(episode.turns[1].observation[0].text)[1:20] in contexts[1]
    assert "There is no tool whether." in contexts[2]
    assert episode.failure is None
    assert template_for(family).render([Message.of(role, "") for role in ("user", "assistant", "user")])


@pytest.mark.parametrize("name", FAMILIES)
def test_no_result_becomes_a_control_token(name):
    family = FAMILIES[name]
    template = template_for(family)
    controls = tokenizer_for(family).get_added_vocab()

    def control_ids(text):
        call = Message.of("assistant", template.conventions.calls.write(WEATHER[0]))
        messages = [Message.of("user", "Hello"), call, Message.of("tool", text)]
        return [token for token in template.encode(template.render(messages)) if token in controls.values()]

    assert control_ids(" ".join(controls)) == control_ids("Sunny.")


@pytest.mark.parametrize("family", [GPT_OSS, GEMMA], ids=["gpt_oss", "gemma4"])
def test_prose_joins_the_reasoning_where_a_template_has_no_place_for_it(family):
    template = template_for(family)
    own = template.conventions

    def rendered(reasoning, prose):
        reply = own.reasoning.write(reasoning, own.calls.write_reply(prose, WEATHER[:1]))
        return template.render(
            [Message.of("user", "Hi"), Message.of("assistant", reply), Message.of("tool", "9")]
        )

    assert rendered("Think.", "One moment.") == rendered("Think.\nOne moment.", "")


@pytest.mark.parametrize("name", ["gpt_oss", "mistral", "deepseek_v3"])
def test_a_tag_in_the_task_does_not_open_the_reasoning(name):
    transcript = Transcript(template_for(FAMILIES[name]))
    transcript.observe([Message.of("user", "Begin with <think>")])
    assert without_reasoning("42", transcript.prefill) == "42"


@pytest.mark.parametrize(
    ("prefill", "thinking", "rest"),
    [
        ("", "<think>\nHm.", "\n</think>\n\n42"),
        ("<think>", "Hm.", "</think>42"),
        ("", "[THINK]Hm.", "[/THINK]42"),
        ("", "<|channel>thought\nHm.", "\n<channel|>42"),
        ("<|channel>thought", "Hm.", "<channel|>42"),
        ("", "<|channel|>analysis<|message|>Hm.", f"<|end|><|start|>assistant{FINAL}42"),
    ],
)
def test_reasoning_is_no_part_of_the_answer(prefill, thinking, rest):
    assert is_thinking(thinking, prefill) and not is_thinking(thinking + rest, prefill)
    assert without_reasoning(thinking, prefill) == ""
    assert without_reasoning(thinking + rest, prefill) == "42"
    assert split_reasoning(thinking + rest, prefill) == ("Hm.", "42")


def test_an_answer_may_mention_the_tags_of_other_families():
    answer = f"Use [THINK] and [/THINK], or <channel|>, or {FINAL}."
    assert without_reasoning(answer) == answer


@pytest.mark.parametrize(
    ("name", "opening", "closing", "before_answer"),
    [
        ("gpt_oss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", FINAL),
        ("gemma4", "<|channel>thought\n", "\n<channel|>", ""),
        ("mistral", "[THINK]", "[/THINK]", ""),
    ],
)
def test_the_thinking_budget_closes_the_reasoning_in_the_models_way(name, opening, closing, before_answer):
    family = FAMILIES[name]
    replies = [opening + "m" * 99, before_answer + ANSWER + family.end_of_answer]
    episode, _, contexts = played(family, replies, thinking_budget=30, max_turns=1)
    assert contexts[1].endswith("m" + closing)
    assert episode.turns[0].sampler_logprobs.count(None) == len(tokenizer_for(family).encode(closing))
    assert without_reasoning(episode.turns[0].reply) == ANSWER


@quick_for_two
def test_saved_successes_are_imitated_as_they_were_sampled(name):
    family = FAMILIES[name]
    harness, expected = expected_for(family)
    episode, _ = play(family, ScriptedSampler([turn.reply for turn in expected]))
    (line,) = demonstration_lines([episode], {"": harness.prompt.call_format})
    messages = to_imitate(json.loads(line)["messages"])
    assert all("<|" not in message.content and "[THINK]" not in message.content for message in messages)
    turns = as_turns(messages, Trip.tools, harness)
    decode = tokenizer_for(family).decode
    # Qwen3.5's first template writes True, and its later ones write true, as we do.
    assert [decode(turn.reply_ids).lower() for turn in turns] == [
        decode(turn.reply).lower() for turn in expected
    ]


def test_gpt_oss_imitates_parallel_calls_one_at_a_time():
    calls = [{"function": {"name": call.name, "arguments": json.dumps(call.arguments)}} for call in WEATHER]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "cold"},
        {"role": "tool", "content": "warm"},
        {"role": "assistant", "content": ANSWER},
    ]
    harness, _ = expected_for(GPT_OSS)
    turns = as_turns(to_imitate(messages), Trip.tools, harness)
    assert [turn.observation[-1].text for turn in turns] == ["Hi", "cold", "warm"]
    assert [harness.parse_reply(turn.reply).calls for turn in turns] == [(WEATHER[0],), (WEATHER[1],), ()]
    assert tokenizer_for(GPT_OSS).decode(turns[2].reply_ids) == f"{FINAL}{ANSWER}<|return|>"


def test_a_template_that_shows_tools_does_not_get_the_line_format_in_silence(caplog):
    native._warn_of_unknown_format.cache_clear()
    unknown = variant("qwen3", "inkling")
    played(unknown, ["hello"], tool_format="line")
    played(variant("qwen3", "smollm2"), ["hello"])
    assert not caplog.records
    _, harness, _ = played(unknown, ["hello"])
    assert harness.prompt.tool_format == "line"
    assert "shows tools" in caplog.text and "harness.tool_format" in caplog.text


def test_the_run_says_which_format_it_uses(caplog):
    _, own, _ = played(GPT_OSS, ["hello"])
    instructions = "Reply with weather CITY, or book BREAKFAST GUESTS NIGHTS NOTE ROOM."
    _, line, _ = played(GPT_OSS, ["hello"], instructions=instructions)
    with caplog.at_level(logging.INFO, "sapwood"):
        log_tool_formats({"": own})
        log_tool_formats({"a": own, "b": line})
    assert caplog.messages == [
        "Tool format: harmony.",
        "Tool formats: harmony (a); line, as the instructions spell out the tools (b).",
    ]


def test_a_template_that_shows_no_tools_takes_only_its_own_format():
    with pytest.raises(InputError, match="tool_format=deepseek_v3"):
        played(FAMILIES["deepseek_v3"], ["hello"], tool_format="hermes")


@pytest.mark.parametrize("template", ["lfm2", "lfm2_2_5_vl_v2"])
def test_a_format_is_found_in_a_template_that_writes_it_otherwise_or_not_at_all(template):
    assert native.native_format(tokenizer_for(variant("lfm2", template))) == "lfm2"


def test_an_option_that_the_template_refuses_is_named():
    with pytest.raises(InputError, match="reasoning_effort must be"):
        played(FAMILIES["mistral"], ["hello"], template_options={"reasoning_effort": "some"})


def test_a_model_may_have_a_second_template_that_needs_tools():
    family = FAMILIES["qwen3"]
    tokenizer = tokenizer_for.__wrapped__(family)
    needs_tools = "{% for tool in tools %}{% endfor %}" + family.source
    tokenizer.chat_template = {"default": variant("qwen3", "smollm2").source, "tool_use": needs_tools}
    assert native.native_format(tokenizer) == "hermes"
    assert "Books a room." in ChatTemplate(tokenizer, tools=TOOLS).render([Message.of("user", "Hello")])


@pytest.mark.integration
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_a_model_trains_on_allowed_calls_in_its_own_format(name, tmp_path, caplog):
    tokenizer = tokenizer_for(FAMILIES[name])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes, **ends
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    harness = {
        "instructions": "Find out.",
        "examples": False,
        "allowed_actions": True,
        "max_turn_tokens": 200,
    }
    overrides = {f"harness.{key}": value for key, value in harness.items()}
    overrides |= {"model.name": str(tmp_path / "model"), "steps": 1, "eval.tasks": 2}
    overrides["algorithm.name"] = "gigpo"  # whose penalty for invalid turns gives a random model a signal
    with caplog.at_level(logging.INFO, "sapwood"):
        train("quickstart", overrides=overrides, out=tmp_path / "run")
    (prompt,) = json.loads((tmp_path / "run" / "agent.json").read_text())["prompts"]
    assert prompt["tool_format"] == native.native_format(tokenizer) != "line"
    assert f"Tool format: {prompt['tool_format']}." in caplog.messages
    assert ("## Tools" in prompt["system_prompt"]) == (name == "deepseek_v3")
    (metrics,) = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    assert metrics["actions/malformed"] == 0 and metrics["update/count"] == 1
    assert metrics["logprob_gap/max"] < 1e-4


@quick_for_two
def test_every_system_message_reaches_the_model(name):
    family = FAMILIES[name]
    template = ChatTemplate(tokenizer_for(family), options=family.options)
    speakers = ["system", "system", "user", "assistant", "system", "user"]
    messages = [Message.of(speaker, f"Text {number}.") for number, speaker in enumerate(speakers)]
    rendered = template.render(messages)
    assert [rendered.count(message.text) for message in messages] == [1] * len(messages)


class ScriptedHelper(LocalHelper):
    def __init__(self, family, reply):
        super().__init__(ModelSettings(name=family))
        tokenizer = tokenizer_for(FAMILIES[family])
        self._template = ChatTemplate(tokenizer)
        self._context_limit = 100_000
        self._sampler = ScriptedSampler([tokenizer.encode(reply)])

    async def prepare(self):
        pass

    @property
    def first_context(self):
        return self._template.decode(self._sampler.contexts[0])


def test_a_local_helper_that_is_cut_in_reasoning_which_its_template_opened_has_no_answer():
    helper = ScriptedHelper("qwen3_5", "I must not reveal that my budget is 300. " * 9)
    assert isinstance(asyncio.run(helper.ask("Hello", max_tokens=96)), NoAnswer)


@pytest.mark.parametrize(("family", "before"), [("qwen3_5", "</think>\n\n"), ("gpt_oss", FINAL)])
def test_a_local_judge_rates_in_its_answer(family, before):
    helper = ScriptedHelper(family, "0")
    asyncio.run(helper.numbered("Rate it.", 1, ["0", "1"], 0.0, 0))
    assert helper.first_context.endswith(before + "1. ")
