"""Typed functions as tools."""

import asyncio
from typing import Literal
from urllib.error import URLError

import pytest
from pydantic import BaseModel

from sapwood import Action, InputError, ToolCall, ToolEnv, tool
from sapwood.chat.calls import HermesFormat


class Point(BaseModel):
    x: int


def double(number: int) -> int:
    """Twice a number."""
    return 2 * number


class Box(ToolEnv):
    functions = (double,)

    def reset(self, task, seed):
        self.items = []
        self.gate = asyncio.Event()

    def verify(self, task):
        return 0

    @tool
    def add(self, item: str, count: int = 1, size: Literal["big", "small"] = "big", at: Point | None = None):
        """Put something in.

        Args:
            item: What to put in.
        """
        self.items += [item] * count
        return {"items": self.items, "x": at and at.x}

    @tool
    def fail(self, how: str):
        raise {"misuse": ValueError("No."), "bug": ZeroDivisionError(), "outage": URLError("")}[how]

    @tool
    async def wait(self):
        await self.gate.wait()
        return "through"

    @tool
    async def open(self):
        self.gate.set()

    @tool(ends=True)
    def stop(self):
        pass


def step(*calls):
    box = Box()
    box.reset(None, 0)
    return box.step(Action("", tuple(ToolCall(*call) for call in calls)))


def test_a_schema_comes_from_the_signature_and_the_docstring():
    schemas = {entry["function"]["name"]: entry["function"] for entry in HermesFormat(Box.tools).schemas()}
    add = schemas["add"]["parameters"]
    assert (schemas["add"]["description"], add["required"]) == ("Put something in.", ["item"])
    assert add["properties"]["item"] == {"type": "string", "description": "What to put in."}
    assert add["properties"]["size"]["enum"] == ["big", "small"]
    assert add["properties"]["at"]["anyOf"][0]["properties"] == {"x": {"type": "integer"}}
    assert schemas["double"]["parameters"]["properties"] == {"number": {"type": "integer"}}


def test_arguments_are_converted_and_results_become_text():
    done = step(("add", {"item": "a", "count": "2", "at": {"x": 3}}), ("double", {"number": 4}))
    assert done.observation == ['{"items": ["a", "a"], "x": 3}', "8"]


def test_a_wrong_argument_is_named():
    done = step(("add", {"item": "a", "size": "huge"}))
    assert done.status == "invalid" and "size: Input should be 'big' or 'small'" in done.observation[0]


def test_a_model_cannot_escape_its_score_by_causing_an_error_but_an_outage_is_raised():
    assert [step(("fail", {"how": how})).status for how in ("misuse", "bug")] == ["invalid", "tool_error"]
    with pytest.raises(URLError):
        step(("fail", {"how": "outage"}))


def test_parallel_async_calls_overlap_and_keep_their_order():
    done = asyncio.run(asyncio.wait_for(step(("wait",), ("double", {"number": 1}), ("open",)), 5))
    assert done.observation == ["through", "2", "Done."]


def test_nothing_runs_after_the_call_that_ends_the_episode():
    done = step(("stop",), ("fail", {"how": "outage"}))
    assert done.done and done.status == "ok"


def test_a_parameter_without_a_type_is_refused():
    with pytest.raises(InputError, match="no schema for city"):
        type("Bad", (Box,), {"weather": tool(lambda self, city: "")})
