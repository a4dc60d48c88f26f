"""Calls of the model that are no action, such as a plan or a summary. The manual calls them asides."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sapwood.chat.reasoning import without_reasoning
from sapwood.config.harness import HarnessSettings
from sapwood.core.episode import AuxiliaryPurpose
from sapwood.core.message import Message, Speaker
from sapwood.envs.live import Outage
from sapwood.harness.client import ModelClient
from sapwood.harness.trace import Trace

INSTRUCTIONS: Mapping[AuxiliaryPurpose, str] = {
    "plan": "Write a short plan for this task. Do not act yet.",
    "summary": "Sum up what has been done and found out so far. Keep all that the task still needs.",
    "reflection": "This try at a task failed. Say briefly what went wrong, and what to do instead.",
    "rating": "How likely is this try to solve its task? Reply with a digit, from 0 (not) to 9 (surely).",
}
MAX_REQUEST_OBSERVATIONS = 2  # a request may be as long as so many observations


@dataclass(frozen=True)
class AuxiliaryCalls:
    """Makes auxiliary calls. Each has a context of its own, and is trained as a turn of its episode."""

    settings: HarnessSettings
    client: ModelClient  # that shows no tools

    async def ask(
        self,
        purpose: AuxiliaryPurpose,
        request: str,
        trace: Trace,
        max_tokens: int | None = None,
        *,
        choices: Sequence[str] = (),
        instructions: str = "",
    ) -> str:
        """Sample a reply, add it to `trace`, and return its text, even if that was cut short.

        `choices` apply only under `harness.allowed_actions`. `harness.prompts` overrides `instructions`.
        """
        settings = self.settings
        if purpose != "memory":  # a chunk has been cut to size already
            request = self.client.shorten(request, MAX_REQUEST_OBSERVATIONS * settings.max_observation_tokens)
        prompt = settings.prompts.get(purpose, instructions or INSTRUCTIONS[purpose])
        conversation = self.client.with_token_cap(max_tokens or settings.aside_tokens).new_conversation()
        allowed = choices if settings.allowed_actions else ()
        turn = await conversation.reply(_messages(prompt, request), trace, allowed)
        if turn is None:
            key = "chunk_tokens" if purpose == "memory" else "max_observation_tokens"
            raise Outage("harness", f"the request for a {purpose} fills the context; lower harness.{key}")
        trace.turns.append(replace(turn, purpose=purpose))
        return without_reasoning(turn.reply, conversation.prefill).strip()


def mark_last_turn_invalid(trace: Trace) -> None:
    """Record that the reply to the last auxiliary call could not be used."""
    trace.turns[-1] = replace(trace.turns[-1], status="invalid")


def _messages(prompt: str | Sequence[str], request: str) -> list[Message]:
    """A prompt is the instructions, or a list of them and then pairs of a request and its reply."""
    system, *examples = [prompt] if isinstance(prompt, str) else prompt
    messages = [Message.of("system", system)] if system else []
    speakers: Iterator[Speaker] = itertools.cycle(["user", "assistant"])
    for text in (*examples, request):
        messages.append(Message.of(next(speakers), text))
    return messages
