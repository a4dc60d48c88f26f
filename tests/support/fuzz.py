"""Seeded damage to logs."""

import json

from sapwood import InputError
from sapwood.report import view
from tests.support.logs import jsonl

ODD_VALUES = [
    None,
    True,
    -1,
    1e308,
    10**400,
    float("nan"),
    "",
    "\ud800",
    "[",
    [],
    [[]],
    [None],
    {},
    {"role": 1},
]


def mangled(text, rng):
    """Its bytes, or a value somewhere inside it."""
    try:
        values = [json.loads(text)] if text.startswith("{\n") else [*map(json.loads, text.splitlines())]
    except ValueError:
        values = []
    if values and rng.random() < 0.7:
        for _ in range(rng.randint(1, 6)):
            holder = values
            key = rng.randrange(len(values))
            while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85:
                holder = holder[key]
                key = rng.choice(list(holder if isinstance(holder, dict) else range(len(holder))))
            holder[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
        return jsonl(values).encode()
    return flipped(text.encode(), rng)


def flipped(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 8)):
        start = rng.randrange(len(data))
        data[start : start + rng.choice([0, 1, 40])] = rng.choice([rng.randbytes(2), b"9" * 400, b"\n", b"-"])
    return bytes(data[: rng.choice([None, rng.randrange(len(data) + 1)])])


def survives(path, tmp_path):
    """Whether it could be read. Anything but a result or an InputError fails the test."""
    try:
        return bool(view(path, html=tmp_path / "page.html"))
    except InputError:
        return False
