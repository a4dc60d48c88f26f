"""Putting a harness together for one environment and one model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sapwood.chat.calls import CallFormat, call_format, usage
from sapwood.chat.template import ChatTemplate
from sapwood.core.env import Env
from sapwood.core.message import Message
from sapwood.envs.live import EnvPool
from sapwood.recipes.settings import HarnessSettings
from sapwood.rollout.harness import Harness
from sapwood.rollout.references import Demonstration, demonstrate


@dataclass(frozen=True)
class Prompt:
    """The part of a harness that needs no model, so that a fault in it shows before one loads."""

    settings: HarnessSettings
    instructions: str
    examples: Sequence[Demonstration]
    calls: CallFormat | None
    accepts_cut_replies: bool

    def harness(self, tokenizer: Any, stop_ids: Iterable[int], context_limit: int) -> Harness:
        tools = self.calls.schemas() if self.calls else []
        template = ChatTemplate(
            tokenizer, options=self.settings.template_options, tools=tools, stop_ids=stop_ids
        )
        limit = min(context_limit, self.settings.max_context_tokens or context_limit)
        harness = Harness(self.settings, template, self.calls, (), limit, self.accepts_cut_replies)
        preamble = [Message.of("system", self.instructions)] if self.instructions else []
        for question, *rest in self.examples:
            preamble += [Message.of("user", question.observation[0]), Message.of("assistant", question.reply)]
            for exchange in rest:
                preamble += [
                    *harness.as_messages(exchange.observation),
                    Message.of("assistant", exchange.reply),
                ]
        return replace(harness, preamble=tuple(preamble))


async def write_prompt(env: Env, pool: EnvPool, settings: HarnessSettings) -> Prompt:
    calls = call_format(settings.tool_format, env.tools) if env.tools else None
    instructions = env.instructions if settings.instructions is None else settings.instructions
    if calls and not calls.schemas() and not all(usage(tool) in instructions for tool in env.tools):
        lines = [f"{usage(tool)}: {tool.description}".removesuffix(": ") for tool in env.tools]
        instructions = "\n".join([instructions, "Reply with one of these, on one line:", *lines]).lstrip()
    tasks = env.examples() if settings.examples else ()
    examples = [await demonstrate(task, env, pool, calls) for task in tasks]
    return Prompt(settings, instructions, examples, calls, env.accepts_cut_replies)
