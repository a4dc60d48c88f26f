"""`harness.memory`: inputs that are longer than the context."""

import random

import pytest

from sapwood.harness.parts.memory import split_into_chunks
from tests.support.chat import play
from tests.support.parts import Reader, saying

RECALL = {"env__name": "recall", "harness__examples": False, "harness__max_context_tokens": 700}


def test_chunks_lose_nothing_and_keep_their_limit():
    class ModelClient:
        count = staticmethod(len)

    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("abcdefgh .\n", k=rng.randrange(200)))
        limit = rng.randint(1, 30)
        chunks = split_into_chunks(text, limit, ModelClient)
        assert "".join("".join(chunks).split()) == "".join(text.split())
        assert all(0 < len(chunk) <= limit for chunk in chunks)


def perfect_reader(system, last, _):
    lines = last.replace("Memory: ", "").splitlines()
    if "Rewrite" in system:
        name = lines[0].split()[-2]
        return ["-", *(line for line in lines if line.startswith(f"{name} lives"))][-1]
    if "Keep a memory" in system:
        stale = [line[0] for line in lines[:-1] if line.split()[1] == lines[-1].split()[1]]
        if "lives" not in lines[-1]:
            return "noop"
        return f"update {stale[0]}" if stale else "add"
    name = lines[-1].split()[-2]
    cities = [line.split()[-1] for line in lines if line.startswith(f"{name} lives")]
    return cities[-1] if cities else "?"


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
