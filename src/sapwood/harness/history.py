"""An attempt so far, and how much of it the model is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sapwood.chat.calls import BadCall
from sapwood.config.harness import HarnessSettings
from sapwood.core.env import Action
from sapwood.core.episode import Ending
from sapwood.core.image import Image
from sapwood.core.message import Message
from sapwood.envs.teams import Ask, TeamRound
from sapwood.harness.conversation import Conversation


@dataclass(frozen=True)
class Transition:
    """An action, and what came of it."""

    turn: int  # its place in the trace
    line: str  # as the line format has it
    sent: Action | BadCall | None  # None if the harness held it back
    results: tuple[str, ...]  # in the environment's own words
    reply: Message
    answer: tuple[Message, ...]  # as the model is shown it
    is_bad: bool
    taken_back: bool = False  # for a retry: it costs no turn, and is shown only until one succeeds
    images: tuple[Image, ...] = ()  # that came with the results


@dataclass(frozen=True)
class History:
    seed: int  # the environment's
    opening: tuple[Message, ...]  # in its own words
    task: str  # the line that says what to do
    head: tuple[Message, ...]  # the instructions, the worked examples, and the opening as it is shown
    moves: tuple[Transition, ...] = ()
    plan: str = ""
    reflections: tuple[str, ...] = ()
    summary: str = ""
    summarised: int = 0  # of the moves that stand

    @property
    def standing(self) -> list[Transition]:
        return [move for move in self.moves if not move.taken_back]

    @property
    def retried(self) -> Sequence[Transition]:
        """The moves that were taken back since the last that stands."""
        standing = [at for at, move in enumerate(self.moves, 1) if not move.taken_back]
        return self.moves[max(standing, default=0) :]

    def context(self, settings: HarnessSettings) -> tuple[list[Message], list[Message]]:
        """What the model is to see now: what is past, and what is new to it."""
        standing = self.standing
        recent = standing[-settings.window :] if settings.context == "window" else standing[self.summarised :]
        said = [message for move in (*recent, *self.retried) for message in (move.reply, *move.answer)]
        messages = [*self._annotated_head(), *said]
        past = len(messages) - len(self.moves[-1].answer) if self.moves else 0
        return messages[:past], messages[past:]

    def story(self, moves: Sequence[Transition] | None = None) -> str:
        """The opening and the moves that stand, as one text."""
        shown = self.standing if moves is None else moves
        lines = [text for move in shown for text in (f"> {move.line}", *(m.text for m in move.answer))]
        return "\n".join(filter(None, [*(message.text for message in self.head[-1:]), *lines]))

    def _annotated_head(self) -> Sequence[Message]:
        head = list(self.head)
        if self.reflections:  # after the task, a small model would go on with them and not act
            system = [head.pop(0).text] if head and head[0].speaker == "system" else []
            noted = (f"After an earlier try you noted: {note}" for note in self.reflections)
            head.insert(0, Message.of("system", "\n".join([*system, *noted])))
        if notes := [
            f"{n}: {text}" for n, text in (("Your plan", self.plan), ("So far", self.summary)) if text
        ]:
            head[-1] = head[-1].with_text("\n".join([head[-1].text, *notes]))
        return head


@dataclass(frozen=True)
class ForkPoint:
    """All that it takes to go on from a point in an attempt, any number of times."""

    course: History
    conversation: Conversation
    heard: tuple[Message, ...]  # by that conversation
    snapshot: object | None  # of the environment; without one, the moves are replayed

    @property
    def seed(self) -> int:
        return self.course.seed


class PlayerState(NamedTuple):
    """One player of a team, between two rounds."""

    ask: Ask  # its last
    place: ForkPoint
    heard: int  # in which round
    ending: Ending | None


@dataclass(frozen=True)
class TeamForkPoint:
    """The same for a team, before a round."""

    seed: int
    sent: tuple[Action, ...]
    round: TeamRound
    seats: tuple[PlayerState, ...]


ForkPoints = dict[int, ForkPoint | TeamForkPoint]  # by the number of turns before each
