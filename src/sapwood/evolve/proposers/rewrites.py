"""Edits of a harness that `evolve.model` writes, from episodes that failed and the lessons so far."""

from collections.abc import Sequence

from sapwood.core.message import Message
from sapwood.evolve.candidates.proposals import Evidence, UnreadableReply
from sapwood.evolve.proposers.edits import HarnessEdit
from sapwood.evolve.proposers.model import describe_evidence
from sapwood.verifiers.blocks import code_blocks

MAX_CHARACTERS = 1000
SHOWN_LESSONS = 6

_SYSTEM_PROMPT = "You improve the prompt of an agent. Reply with the new text alone."
_CODE_REQUEST = (
    "Write a Python function edit(text) that takes what the environment says, and returns it in a form that "
    "the agent reads more easily. It must not choose the action. Use only the standard library."
)


def _new_instructions(evidence: Evidence) -> str | UnreadableReply:
    return _ask_for_text(evidence, "Write better instructions for the agent, in three sentences at most.")


def _new_tool_descriptions(evidence: Evidence) -> dict[str, str] | UnreadableReply | None:
    if not evidence.tools:
        return None
    tool = evidence.rng.choice(evidence.tools)
    descriptions = evidence.recipe.harness.tools
    current = descriptions.get(tool.name, tool.description)
    request = f"The tool {tool.name} is described as {current!r}. Describe it better, in one sentence."
    text = _ask_for_text(evidence, request)
    return text if isinstance(text, UnreadableReply) else {**descriptions, tool.name: text}


def _new_notes(evidence: Evidence) -> tuple[str, ...] | UnreadableReply:
    text = _ask_for_text(evidence, "Write one sentence of advice that would have prevented these failures.")
    return text if isinstance(text, UnreadableReply) else (*evidence.recipe.harness.notes, text)


def _new_code(evidence: Evidence) -> str | UnreadableReply:
    current = evidence.recipe.harness.code
    request = f"{_CODE_REQUEST} Now it is:\n{current}" if current else _CODE_REQUEST
    return _ask_for_text(evidence, request)


def _ask_for_text(evidence: Evidence, request: str) -> str | UnreadableReply:
    lessons = [lesson for lesson in evidence.lessons if lesson.tasks][-SHOWN_LESSONS:]
    lesson_lines = [f"To {lesson.edit} brought {100 * lesson.gain:+.0f} points." for lesson in lessons]
    prompt = "\n".join([describe_evidence(evidence), *lesson_lines, "", request])
    (reply,) = evidence.ask([[Message.of("system", _SYSTEM_PROMPT), Message.of("user", prompt)]])

    blocks = code_blocks(reply)
    text = (blocks[0] if blocks else reply).strip()
    if not 0 < len(text) <= MAX_CHARACTERS:
        return UnreadableReply(reply, f"The reply is empty, or over {MAX_CHARACTERS} characters.")
    return text


EDITS: Sequence[HarnessEdit] = (
    HarnessEdit("rewrite the instructions", "instructions", _new_instructions),
    HarnessEdit("describe a tool anew", "tools", _new_tool_descriptions),
    HarnessEdit("add a note", "notes", _new_notes),
    HarnessEdit("edit observations by code", "code", _new_code),
)
