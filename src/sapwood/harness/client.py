"""How a harness speaks to a model, whether by token ids or through an endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from sapwood.chat.calls import CallFormat
from sapwood.core.episode import Branch, Score, Turn
from sapwood.core.message import Message

if TYPE_CHECKING:
    from sapwood.harness.history import Place, Places, TeamPlace


@dataclass(frozen=True)
class Fork:
    """Where to take up an earlier episode."""

    branch: Branch
    turns: Sequence[Turn]  # all of that episode's
    place: "Place | TeamPlace"


@dataclass
class Trace:
    """An episode in the making. The harness fills it in, so it outlives a failure."""

    seed: int
    temperature: float
    turns: list[Turn] = field(default_factory=list)
    unseen: tuple[Message, ...] = ()  # the observation that no turn has answered yet
    fork: Fork | None = None
    places: "Places | None" = None  # if given, it gets the one before each action
    group: str = ""
    score: Score | None = None  # if the harness is a user's that scores itself

    @property
    def last_ids(self) -> list[int]:
        """The last turn's context and reply."""
        ids: list[int] = []
        for turn in self.turns:
            ids[turn.kept :] = turn.added_ids + turn.reply_ids
        return ids


class Conversation(Protocol):
    out_of_room: bool  # whether the context, and not the token cap, bounded the last reply
    opening: str  # what the template wrote just before it

    async def reply(self, trace: Trace, allowed: Sequence[str]) -> Turn | None:
        """Answer `trace.unseen`, with one of `allowed` if there are any. None if the context is full."""

    def copy(self) -> "Conversation": ...


class ModelClient(Protocol):
    @property
    def source(self) -> str:
        """Whatever of it shapes the prompt, for the harness's hash."""

    def begin(self, past: Sequence[Message] = ()) -> Conversation: ...

    def with_token_cap(self, max_tokens: int) -> "ModelClient": ...

    def with_tools(self, calls: CallFormat | None) -> "ModelClient": ...

    def count(self, text: str) -> int:
        """Its tokens."""

    def shorten(self, text: str, max_tokens: int) -> str: ...
