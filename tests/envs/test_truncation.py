"""A huge result is cut before anything copies it."""

import json
import random
import re
import tracemalloc
from dataclasses import dataclass
from types import SimpleNamespace

import PIL.Image
import pytest
from pydantic import BaseModel

from sapwood import Action, Image, Step, ToolCall, ToolEnv
from sapwood.chat.template import ChatTemplate
from sapwood.core.text import cut
from sapwood.envs.hosts import EnvError, truncate_result
from sapwood.envs.truncation import MAX_RESULT, truncate
from tests.support.chat import play, tokenizer_for

SIZE = 40_000_000


class Page(BaseModel):
    text: str


@dataclass
class File:
    text: str


class Row:
    def __init__(self, text):
        self.text = text

    def __str__(self):
        return f"<{self.text[:2000]}>"


def refuse(text):
    raise ValueError(text)


SHAPES = {
    "text": lambda text: text,
    "step": lambda text: Step([text, text]),
    "nested": lambda text: {"files": [{"text": text}]},
    "lines": lambda text: ["first", *[text[5:1000]] * 40_000, "last"],
    "observed lines": lambda text: Step(["first", *[text[5:1000]] * 40_000, "last"]),
    "model": lambda text: Page(text=text),
    "dataclass": File,
    "namespace": lambda text: SimpleNamespace(text=text),
    "values": lambda text: {"text": text}.values(),
    "objects": lambda text: ["first", *[Row(text)] * 20_000, "last"],
    "refusal": refuse,
    "key": lambda text: {}[text],
}


@pytest.fixture(scope="module")
def huge():
    return "first" + " x" * (SIZE // 2) + "last"


def with_peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [*SHAPES, "bytes"])
def test_a_result_keeps_its_ends_in_memory_that_does_not_follow_its_size(shape, huge):
    given, shaped = (huge.encode(), bytes) if shape == "bytes" else (huge, SHAPES[shape])

    def read():
        return shaped(given)

    env = type("One", (ToolEnv,), {"functions": [read], "reset": None, "verify": None})()
    step, peak = with_peak(lambda: truncate_result("step", env.step(Action("", (ToolCall("read"),)))))
    (text,) = step.observation
    assert peak < SIZE / 4 and len(text) < MAX_RESULT + 100
    assert "first" in text[:40] and "last" in text[-80:] and " cut ...]" in text


def test_an_object_is_measured_by_what_it_shows(huge):
    row = Row(huge)
    assert truncate(row, MAX_RESULT) is row
    assert truncate(row, 100) == cut(str(row), 100)


def test_a_large_image_is_not_taken_for_text():
    image = Image.of(PIL.Image.frombytes("RGB", (700, 700), random.Random(0).randbytes(3 * 700 * 700)))
    result = ["A photo.", image]
    assert truncate(result, MAX_RESULT) is result


def test_an_environments_own_error_is_cut_too(huge):
    try:
        raise RuntimeError("no good") from KeyError(huge)
    except RuntimeError as error:
        raised, peak = with_peak(lambda error=error: EnvError.of(error))
    assert peak < SIZE / 40 and "first" in raised.trace and len(raised.trace) < 10_000


def random_value(rng, depth=0):
    kind = rng.choice(["text", "number", "list", "dict"][: 4 if depth < 4 else 2])
    if kind in ("text", "number"):
        return "x" * rng.randrange(3000) if kind == "text" else rng.random()
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(8))]
    return items if kind == "list" else {f"key{n}": item for n, item in enumerate(items)}


@pytest.mark.parametrize("seed", range(30))
def test_what_fits_is_left_alone_and_what_does_not_is_still_json(seed):
    value = random_value(random.Random(seed))
    size = len(json.dumps(value))
    assert truncate(value, 2 * size) is value
    assert len(json.dumps(truncate(value, 4_000))) <= min(size + 500, 30_000)


def test_a_list_that_holds_itself_is_cut():
    loop = []
    loop.append(loop)
    assert "cut" in json.dumps(truncate(loop, 100))


def test_a_second_cut_counts_what_the_first_took():
    assert cut(cut("a" * 10_000, 1_000), 10) == "aaaaa\n[... 9990 characters cut ...]\naaaaa"


@pytest.mark.parametrize("isolation", ["thread", "auto"])
def test_only_the_ends_of_an_observation_are_tokenised_or_stored(isolation, monkeypatch):
    sizes = []
    count = ChatTemplate.count
    monkeypatch.setattr(
        ChatTemplate, "count", lambda self, text: sizes.append(len(text)) or count(self, text)
    )
    monkeypatch.delattr(ChatTemplate, "shorten")
    (episode,) = play(
        "Floods", ["echo", "done"], rollout__isolation=isolation, harness__max_observation_tokens=64
    )
    shown = episode.turns[1].observation[0].text
    head, removed, tail = re.fullmatch(
        r"(hello.*)\n\[\.\.\. (\d+) characters cut \.\.\.\]\n(.*done)", shown
    ).groups()
    assert len(head) + int(removed) + len(tail) == 6 * 5_000_000 + 10
    assert 56 <= len(tokenizer_for("qwen2_5").encode(shown)) <= 66
    assert episode.reward == 1 and max(sizes) < 2_000
