"""Turning OpenAI-style messages into a prompt and moves.

No log says whether an action worked, so that is inferred from the first words of its result.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sapwood.core.episode import ActionStatus
from sapwood.logs.lines import parse_json
from sapwood.logs.records import Move
from sapwood.logs.values import to_dict, to_list, to_text

_HEADLINE = 200  # characters at the start of a result, in which it may say that it is an error
_ERROR_PATTERNS: dict[ActionStatus, re.Pattern[str]] = {
    "malformed": re.compile(
        r"\W*(error\W+)?(previous response had parsing|(failed to|could not|cannot) parse"
        r"|invalid (json|format)|(unknown|no such) (tool|function)|tool \S+ not found)",
        re.I,
    ),
    "invalid": re.compile(r"\W*(error\W+)?((invalid|illegal) (action|move|guess)|nothing happens)", re.I),
    # In turn: the name of an exception or an errno, a word such as "error", an HTTP status, "request failed"
    # and the like, and JSON that reports a failure.
    "tool_error": re.compile(
        r"\W*(\w+(Error|Exception)\b|E[A-Z]{4,}:)"
        r"|(?i:\W*(error|exception|traceback|exit code [1-9]\d*|failed to)\b(?!\W+(null|none|false))"
        r"|\W*(http )?[45]\d\d (unauthori|forbidden|internal|service|too many|bad )"
        r"|\W*(\w+ ){0,2}(request|call|command|connection|execution) (failed|refused|timed out)"
        r"""|\{.*["'](status["']: ?["'](fail|error)|success["']: ?false|error["']: ?["'{][^"'}]))"""
    ),
}


def is_chat(value: Any) -> bool:
    """Return whether a value is a list of messages."""
    return any("role" in to_dict(message) for message in to_list(value))


def as_chat(value: Any, role: str) -> Sequence[Any]:
    """Return messages from a list of them, from that list as JSON, or from the text of one by `role`."""
    if isinstance(value, str) and value.startswith("["):
        decoded = parse_json(value)
        if is_chat(decoded):
            return decoded
    if is_chat(value):
        return value
    return [{"role": role, "content": value}] if value else []


def tool_names(definitions: Any) -> set[str]:
    """Return the names in a list of tool definitions, whether or not they are wrapped in `function`."""
    names = set()
    for tool in map(to_dict, to_list(definitions)):
        name = to_dict(tool.get("function") or tool).get("name")
        if name:
            names.add(to_text(name))
    return names


def read_chat(
    messages: Sequence[Any], tools: Collection[str] = (), in_prompt: int = 0
) -> tuple[str, list[Move]]:
    """Return the prompt and the moves.

    The first `in_prompt` messages belong to the prompt, even if they hold few-shot examples.
    """
    prompt: list[str] = []
    moves: list[Move] = []
    tool_by_call_id: dict[str, str] = {}
    for index, message in enumerate(map(to_dict, messages)):
        if message.get("role") == "assistant" and index >= in_prompt:
            moves.append(_move(message, tools, tool_by_call_id))
        elif moves:
            tool = tool_by_call_id.get(to_text(message.get("tool_call_id")))
            _add_result(moves[-1], to_text(message.get("content")), tool)
        else:
            prompt.append(to_text(message.get("content")))
    return "\n\n".join(prompt), moves


def completion_moves(completion: Any) -> list[Move]:
    """Return the moves of a completion. If it is one text, with any tool output inside, that is one move."""
    messages = as_chat(completion, "assistant")
    if len(messages) > 1 or is_chat(completion):
        _, moves = read_chat(messages)
        return moves
    return [Move(to_text(completion))]


def _move(message: Mapping[str, Any], tools: Collection[str], tool_by_call_id: dict[str, str]) -> Move:
    """Read an assistant's message, and add its calls to `tool_by_call_id`."""
    move = Move(to_text(message.get("content")))
    for entry in to_list(message.get("tool_calls")):
        call = to_dict(_decoded(entry))
        call_id = to_text(call.get("id") or call.get("tool_call_id"))
        call = to_dict(call.get("function")) or call
        name = to_text(call.get("name") or call.get("function_name"))
        arguments = call.get("arguments", call.get("input")) or {}
        tool_by_call_id[call_id] = name
        move.text = f"{move.text}\n{name}({to_text(arguments)})".lstrip("\n")
        move.tool = move.tool or name

        # A custom tool takes free text.
        has_valid_arguments = isinstance(_decoded(arguments), dict) or call.get("type") == "custom"
        is_declared = name in tools if tools else bool(name)
        if not (has_valid_arguments and is_declared):
            move.status = "malformed"
        elif move.status is None:
            move.status = "ok"
    return move


def _decoded(value: Any) -> Any:
    return parse_json(value) if isinstance(value, str) else value


def _add_result(move: Move, result: str, tool: str | None) -> None:
    move.result = f"{move.result}\n{result}" if move.result else result
    if move.status not in (None, "ok"):
        return
    move.status = _status_of(result)
    if tool and move.status != "ok":  # of several calls, the move is named after the first that failed
        move.tool = tool


def _status_of(result: str) -> ActionStatus:
    for status, pattern in _ERROR_PATTERNS.items():
        if pattern.match(result[:_HEADLINE]):
            return status
    return "ok"
