"""Each caller reads code and JSON from a reply in its own way, and the differences decide scores."""

import pytest

from sapwood.core.errors import InputError
from sapwood.evolve.worlds.prompts import patch_in
from sapwood.tasks import code, sql
from sapwood.verifiers.blocks import NoJsonObject, code_blocks, json_object, unfenced

WHOLE = None  # no block is found, so the caller takes the whole reply


@pytest.mark.parametrize(
    ("reply", "closed", "first", "function_body", "query"),
    [
        ("x", [], WHOLE, WHOLE, WHOLE),
        ("```\nx\n```", ["x\n"], "x", "x\n", "\nx\n"),
        ("```sql\nx\n```", ["x\n"], "x", "x\n", "\nx\n"),
        ("```SQLite\nx\n```", ["x\n"], "x", "x\n", "\nx\n"),
        ("```python\nx\n```", ["x\n"], "x", "x\n", "python\nx\n"),
        ("```\nx\n``` or ```\ny\n```", ["x\n", "y\n"], "x", "y\n", "\nx\n"),
        ("```python\nx", [], "x", "x", WHOLE),
        ("```x = 1```", [], "x = 1", WHOLE, "x = 1"),
        ("```sql x```", [], "sql x", WHOLE, " x"),
        ("```python \nx\n```", [], "x", "x\n", "python \nx\n"),
        ("```c++\nx\n```", [], "c++\nx", "x\n", "c++\nx\n"),
        ("``````", [], "", WHOLE, ""),
    ],
)
def test_each_caller_finds_its_own_kind_of_code_block(reply, closed, first, function_body, query):
    def or_whole(block):
        return reply if block is WHOLE else block

    assert code_blocks(reply) == closed
    assert unfenced(reply) == or_whole(first)
    assert code._program("def f():", "f", reply) == f"def f():\n{or_whole(function_body)}"
    assert sql._bare(reply) == or_whole(query)


def json_or_problem(reply, **options):
    try:
        return json_object(reply, **options)
    except NoJsonObject as error:
        return "invalid" if "not valid" in str(error) else "missing"


@pytest.mark.parametrize(
    ("reply", "strict", "lenient"),
    [
        ('So: {"a": {"b": 1}} or {"c": 2}', {"a": {"b": 1}}, {"a": {"b": 1}}),
        ("Nothing.", "missing", "missing"),
        ("{}", {}, "missing"),
        ('Fill {name}: { "a": 1}', "invalid", {"a": 1}),
        ('{"a": "x\ny"}', "invalid", {"a": "x\ny"}),
        ('{"a": 1', "invalid", "invalid"),
        pytest.param('{"a": ' * 100_000, "invalid", "invalid", id="too deep"),
    ],
)
def test_a_lenient_reading_skips_braces_in_prose_and_allows_line_breaks(reply, strict, lenient):
    assert json_or_problem(reply) == strict
    assert json_or_problem(reply, lenient=True) == lenient


def test_a_number_with_more_digits_than_python_reads_makes_a_patch_invalid():
    with pytest.raises(InputError, match="not valid JSON"):
        patch_in('{"sql": ' + "9" * 5000 + "}")
