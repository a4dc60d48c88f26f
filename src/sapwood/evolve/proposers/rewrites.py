"""Edits of a harness that `evolve.model` writes, from episodes that failed and the lessons so far."""

from collections.abc import Sequence

from sapwood.core.message import Message
from sapwood.evolve.candidates.proposals import Evidence, UnreadableReply
from sapwood.evolve.proposers.edits import Edit
from sapwood.evolve.proposers.model import SHOWN_TRIES, case_of
from sapwood.verifiers.blocks import code_blocks

MAX_TEXT = 1000  # characters

_BRIEF = "You improve the prompt of an agent. Reply with the new text alone."
_CODE = (
    "Write a Python function edit(text) that takes what the environment says, and returns it in a form that "
    "the agent reads more easily. It must not choose the action. Use only the standard library."
)


def _instructions(evidence: Evidence) -> str | UnreadableReply:
    return _written(evidence, "Write better instructions for the agent, in three sentences at most.")


def _tool(evidence: Evidence) -> dict[str, str] | UnreadableReply | None:
    if not evidence.tools:
        return None
    tool = evidence.rng.choice(evidence.tools)
    descriptions = evidence.recipe.harness.tools
    now = descriptions.get(tool.name, tool.description)
    text = _written(
        evidence, f"The tool {tool.name} is described as {now!r}. Describe it better, in one sentence."
    )
    return text if isinstance(text, UnreadableReply) else {**descriptions, tool.name: text}


def _note(evidence: Evidence) -> tuple[str, ...] | UnreadableReply:
    text = _written(evidence, "Write one sentence of advice that would have prevented these failures.")
    return text if isinstance(text, UnreadableReply) else (*evidence.recipe.harness.notes, text)


def _code(evidence: Evidence) -> str | UnreadableReply:
    now = evidence.recipe.harness.code
    return _written(evidence, f"{_CODE} Now it is:\n{now}" if now else _CODE)


def _written(evidence: Evidence, request: str) -> str | UnreadableReply:
    learnt = [
        f"To {one.edit} brought {100 * one.gain:+.0f} points." for one in evidence.lessons if one.tasks
    ][-SHOWN_TRIES:]
    case = "\n".join([case_of(evidence), *learnt, "", request])
    (reply,) = evidence.ask([[Message.of("system", _BRIEF), Message.of("user", case)]])
    text = (code_blocks(reply) or [reply])[0].strip()
    return (
        text
        if 0 < len(text) <= MAX_TEXT
        else UnreadableReply(reply, f"The reply is empty, or over {MAX_TEXT} characters.")
    )


EDITS: Sequence[Edit] = (
    Edit("rewrite the instructions", "instructions", _instructions),
    Edit("describe a tool anew", "tools", _tool),
    Edit("add a note", "notes", _note),
    Edit("edit observations by code", "code", _code),
)
