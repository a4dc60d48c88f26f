"""What a request allows its reply to be."""

from dataclasses import dataclass

from sapwood.chat.calls import CallFormat
from sapwood.chat.template import ChatTemplate
from sapwood.core.env import ToolCall
from sapwood.proxy.grammar.calls import CallGrammar
from sapwood.proxy.grammar.lark import SPACED, LarkWriter
from sapwood.proxy.requests import ChatRequest

_SAMPLE_CALL = ToolCall("look_up", {})
_SAMPLE_JSON = "{}"


@dataclass(frozen=True)
class ReplyGrammar:
    """The grammars of one request. Reasoning is free, so they stop before it and begin again after it."""

    at_start: str  # a whole answer, or the tag that opens the reasoning
    without_reasoning: str
    after_reasoning: str
    has_schema: bool  # whether the answer may be JSON, and not only a call
    open_calls: tuple[str, ...]  # after one of these beginnings of a call, the model writes freely


def reply_grammar(
    request: ChatRequest, template: ChatTemplate, call_format: CallFormat, lark: LarkWriter
) -> ReplyGrammar:
    answers = []  # the rule of each kind of answer, with a sample of it
    calls = [CallGrammar(lark, call_format, function) for function in request.callable_functions]
    if calls:
        rule = lark.either(call.write() for call in calls)
        if (
            request.parallel_tool_calls
            and isinstance(request.tool_choice, str)
            and _repeats_calls(call_format)
        ):
            rule = f"{rule} ({lark.literal(call_format.separator)} {rule})*"
        answers.append((rule, call_format.write(_SAMPLE_CALL)))
    schema = None if request.must_call else request.reply_schema
    if schema is not None:
        answers.append((lark.json(schema, SPACED, lenient=False), _SAMPLE_JSON))

    style = template.conventions.reasoning
    direct = lark.either(f"{lark.literal(_lead(template, sample))} {rule}" for rule, sample in answers)
    reasoned = lark.either(f"{lark.literal(_header(template, sample))} {rule}" for rule, sample in answers)
    spacing, has_tag, _ = template.conventions.before_answer.partition(style.open_tag)
    opening = (spacing if has_tag else template.reply_prefix) + style.open_tag
    return ReplyGrammar(
        at_start=lark.grammar(f"{direct} | {lark.literal(opening)}"),
        without_reasoning=lark.grammar(direct),
        after_reasoning=lark.grammar(reasoned),
        has_schema=schema is not None,
        open_calls=tuple(call.opening for call in calls if call.opening),
    )


def _repeats_calls(call_format: CallFormat) -> bool:
    """Whether several calls are written one after the other, and not inside one block."""
    call = call_format.write(_SAMPLE_CALL)
    both = call_format.write_reply("", [_SAMPLE_CALL] * 2)
    return call_format.is_parallel and both == call + call_format.separator + call


def _lead(template: ChatTemplate, answer: str) -> str:
    """What the template writes before such an answer, in a reply without reasoning."""
    conventions = template.conventions
    if conventions.reasoning.is_in(answer):
        return template.reply_prefix
    return template.reply_prefix + conventions.before_answer.removeprefix(template.reply_prefix)


def _header(template: ChatTemplate, answer: str) -> str:
    """What stands between the reasoning and such an answer, as the name of gpt-oss's channel does."""
    style = template.conventions.reasoning
    _, _, after_reasoning = style.write("", answer).partition(style.closing)
    return after_reasoning.removesuffix(answer)
