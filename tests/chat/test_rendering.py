"""Long conversations are rendered and encoded a turn at a time, and must equal those that are done whole."""

import copy
import random
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.models import templates
from sapwood import InputError, ToolCall
from sapwood.chat.rendering import Rendering
from sapwood.chat.template import ChatTemplate
from sapwood.chat.transcript import Transcript
from sapwood.core.message import Message
from tests.support.chat import end_of_turn, tokenizer_for

SHIPPED = Path(find_spec("trl").origin).parent / "chat_templates"
FAMILIES = (
    "cohere deepseek_r1_distill deepseekv3 gemma gemma3 gemma4 glm4moe glm5 gptoss lfm2 llama3_1 mistral "
    "mistral_v3 nemotron_3_nano olmo3_think phi4 qwen2_5 qwen3 qwen3_5_think qwen3_coder smollm2"
).split()
EACH = "{% for message in messages %}<|im_start|>TEXT<|im_end|>{% endfor %}<|im_start|>"
COUNTING = {
    "from the start": "{{ loop.index }} {{ message.content }}",
    "from the end": "{{ message.content if loop.revindex < 30 else 'cut' }}",
}


def template_of(source):
    tokenizer = copy.copy(tokenizer_for("qwen3"))
    tokenizer.chat_template = source
    return ChatTemplate(tokenizer)


def conversations(template, seed, turns=45):
    """Each longer than the last, with loops of tool results between the user's messages if it takes those."""
    rng = random.Random(seed)
    messages = [Message.of("system", "Be brief."), Message.of("user", "hello")]
    speakers = ["user"] + ["tool"] * (seed * 4)
    try:
        template.render([*messages, Message.of("assistant", "echo"), Message.of("tool", "done")])
    except InputError:
        speakers = ["user"]
    for turn in range(turns):
        yield list(messages)
        thought = f"<think>\nhello {turn}\n</think>\n\n" if rng.random() < 0.7 else ""
        messages.append(Message.of("assistant", f"{thought}again {turn}"))
        messages.append(Message.of(rng.choice(speakers), f"there {turn}"))


def assert_renders_as_a_whole(template, seed):
    rendering = Rendering(template)
    for messages in conversations(template, seed):
        rendering = rendering.of(messages)
        assert rendering.text == template.render(messages)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_real_template_gives_the_text_of_the_whole_conversation(family):
    template = template_of((SHIPPED / f"{family}.jinja").read_text("utf-8"))
    for seed in range(3):
        assert_renders_as_a_whole(template, seed)


@pytest.mark.integration
@pytest.mark.parametrize("name", templates.FAMILIES)
def test_so_does_one_with_calls_and_reasoning_in_its_own_format(name, monkeypatch):
    family = templates.FAMILIES[name]
    template = ChatTemplate(templates.tokenizer_for(family), options=family.options)
    own = template.conventions
    whole = template.render
    sizes = []
    monkeypatch.setattr(template, "render", lambda messages: sizes.append(len(messages)) or whole(messages))
    rng = random.Random(0)
    messages = [Message.of("user", "hello")]
    rendering = Rendering(template)
    for turn in range(40):
        call = own.calls.write(ToolCall(f"tool{turn}", {"turn": turn}))
        moves = [(call, ["tool"])] * 4 + [
            (call[:-2], ["tool"]),
            (call, ["tool", "user"]),
            ("again", ["user"]),
        ]
        answer, speakers = rng.choice(moves) if turn < 36 else moves[0]
        messages.append(Message.of("assistant", own.reasoning.write(f"step {turn}", answer)))
        messages += [Message.of(speaker, f"there {turn}") for speaker in speakers]
        sizes.clear()
        rendering = rendering.of(messages)
        assert rendering.text == whole(messages)
    assert rendering.can_shorten and max(sizes) < 16


@pytest.mark.parametrize("text", COUNTING.values(), ids=COUNTING)
def test_so_does_a_template_that_counts_turns(text):
    assert_renders_as_a_whole(template_of(EACH.replace("TEXT", text)), 1)


@pytest.mark.parametrize("earlier_reasoning", ["template", "keep", "drop"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_a_late_turn_renders_and_encodes_no_more_than_an_early_one(name, earlier_reasoning, monkeypatch):
    template = ChatTemplate(tokenizer_for(name))
    work = []

    def counting(method):
        return lambda value: work.append(len(value)) or method(value)

    monkeypatch.setattr(template, "render", counting(template.render))
    monkeypatch.setattr(template, "encode", counting(template.encode))
    transcript = Transcript(template, earlier_reasoning)
    reply = [*tokenizer_for(name).encode("<think>\nhello there\n</think>\n\nagain"), end_of_turn(name)]
    messages = [Message.of("user", "hello")]
    by_turn = []
    for _ in range(100):
        work.clear()
        transcript.observe(messages[-1:])
        by_turn.append(sum(work))
        if earlier_reasoning == "template":
            assert list(transcript.ids) == tokenizer_for(name).encode(template.render(messages))
        text = transcript.reply(reply, stopped=True)
        messages += [Message.of("assistant", text), Message.of("user", "echo")]
    assert by_turn[-1] == by_turn[20]
