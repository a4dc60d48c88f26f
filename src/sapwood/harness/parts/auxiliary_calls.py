"""Calls to the model that are no action. Each has a context of its own, and is trained with its episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sapwood.chat.reasoning import without_reasoning
from sapwood.config.harness import HarnessSettings
from sapwood.core.episode import AuxiliaryPurpose
from sapwood.core.message import Message
from sapwood.envs.live import Outage
from sapwood.harness.client import ModelClient
from sapwood.harness.trace import Trace

INSTRUCTIONS: Mapping[AuxiliaryPurpose, str] = {
    "plan": "Write a short plan for this task. Do not act yet.",
    "summary": "Sum up what has been done and found out so far. Keep all that the task still needs.",
    "reflection": "This try at a task failed. Say briefly what went wrong, and what to do instead.",
    "rating": "How likely is this try to solve its task? Reply with a digit, from 0 (not) to 9 (surely).",
}


@dataclass(frozen=True)
class AuxiliaryCalls:
    settings: HarnessSettings
    client: ModelClient  # that shows no tools

    async def say(
        self,
        purpose: AuxiliaryPurpose,
        request: str,
        trace: Trace,
        tokens: int = 0,
        *,
        choices: Sequence[str] = (),
        instructions: str = "",
    ) -> str:
        """A reply stands even if it is cut. `choices` bind under `harness.allowed_actions`."""
        settings = self.settings
        prompt = settings.prompts.get(purpose, instructions or INSTRUCTIONS[purpose])
        system, *examples = [prompt] if isinstance(prompt, str) else prompt
        if purpose != "memory":  # which is cut to size already
            request = self.client.shorten(request, 2 * settings.max_observation_tokens)
        said = [Message.of("assistant" if at % 2 else "user", t) for at, t in enumerate([*examples, request])]
        conversation = self.client.with_token_cap(tokens or settings.aside_tokens).new_conversation()
        turn = await conversation.reply(
            (*[Message.of("system", system)] * bool(system), *said),
            trace,
            choices if settings.allowed_actions else (),
        )
        if not turn:
            key = "chunk_tokens" if purpose == "memory" else "max_observation_tokens"
            raise Outage("harness", f"the request for a {purpose} fills the context; lower harness.{key}")
        trace.turns.append(replace(turn, purpose=purpose))
        return without_reasoning(turn.reply, conversation.prefill).strip()
