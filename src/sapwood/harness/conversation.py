"""A conversation with a model, which answers new messages with one turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sapwood.core.episode import Turn
from sapwood.core.message import Message
from sapwood.core.sampling import TokenIds, token_ids


@dataclass
class _RebuiltIds:
    """The ids after the first so many turns."""

    turns: int = 0
    ids: TokenIds = field(default_factory=token_ids)


@dataclass
class SamplingContext:
    """What the sampling of a reply needs to know about its episode."""

    seed: int
    temperature: float
    turns: list[Turn] = field(default_factory=list)  # their number is part of the next reply's seed
    group_id: str = ""  # the requests of a group begin alike, so they go to the same KV cache
    conversation: str = ""  # by which that cache finds the last request's path; by default, the seed
    rebuilt: _RebuiltIds = field(default_factory=_RebuiltIds, repr=False, compare=False)

    @property
    def last_ids(self) -> TokenIds:
        """The token ids of the last turn's context and reply."""
        # A turn stores only what differs from the one before, and `turns` only grows.
        rebuilt = self.rebuilt
        for turn in self.turns[rebuilt.turns :]:
            rebuilt.ids = rebuilt.ids[: turn.kept] + token_ids(turn.added_ids + turn.reply_ids)
        rebuilt.turns = len(self.turns)
        return rebuilt.ids


class Conversation(Protocol):
    """The messages that a model has been sent, and its replies to them."""

    out_of_room: bool  # whether the context limit, and not the token cap, bounded the last reply
    prefill: str  # what the template wrote just before the last reply, which may open the reasoning

    async def reply(
        self, messages: Sequence[Message], context: SamplingContext, choices: Sequence[str] = ()
    ) -> Turn | None:
        """Add the messages and sample a reply, which is one of `choices` if there are any.

        Returns None if the messages fill the model's context. The caller adds the turn to `context.turns`.
        """

    def copy(self) -> "Conversation":
        """A conversation that goes on from here without changing this one."""
