"""An attempt so far, how much of it the model is shown, and the points from which it can go on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    """An action, with the observation that followed it."""

    turn_index: int  # in the trace
    line: str  # the action in the line format
    action: Action | BadCall | None  # None if the harness refused it
    reply: Message
    results: tuple[str, ...]  # in the environment's own words
    images: tuple[Image, ...]
    is_bad: bool
    is_retried: bool  # if so, it costs no turn, and is shown only until a retry succeeds
    observation: tuple[Message, ...] = ()  # the results as the model is shown them

    @property
    def messages(self) -> tuple[Message, ...]:
        return (self.reply, *self.observation)


@dataclass(frozen=True)
class History:
    """An attempt so far. It is immutable, and the model's context is a function of it, so forks share it."""

    seed: int  # the environment's
    opening: tuple[Message, ...]  # in the environment's own words
    task: str  # the line that says what to do
    first_messages: tuple[Message, ...]  # the instructions, the few-shot examples, and the opening as shown
    transitions: tuple[Transition, ...] = ()
    plan: str = ""
    reflections: tuple[str, ...] = ()
    summary: str = ""
    summarised: int = 0  # how many of the counted transitions the summary replaces
    # These follow from `transitions`. They are kept up with them, so that no turn goes through all before it.
    counted: tuple[Transition, ...] = ()  # those that cost a turn, which are all that were not retried
    counted_messages: tuple[Message, ...] = ()

    @property
    def open_retries(self) -> Sequence[Transition]:
        """The retried transitions since the last that counted."""
        start = len(self.transitions)
        while start and self.transitions[start - 1].is_retried:
            start -= 1
        return self.transitions[start:]

    def with_next(self, transition: Transition) -> "History":
        """The history with one more transition."""
        history = replace(self, transitions=(*self.transitions, transition))
        if transition.is_retried:
            return history
        messages = (*self.counted_messages, *transition.messages)
        return replace(history, counted=(*self.counted, transition), counted_messages=messages)

    def with_last(self, transition: Transition) -> "History":
        """The history with another transition in the place of its last."""
        last = self.transitions[-1]
        history = replace(self, transitions=self.transitions[:-1])
        if not last.is_retried:
            messages = self.counted_messages[: -len(last.messages)]
            history = replace(history, counted=self.counted[:-1], counted_messages=messages)
        return history.with_next(transition)

    def context(self, settings: HarnessSettings) -> tuple[list[Message], list[Message]]:
        """The messages that the model is to see now: the past, and what it has yet to answer."""
        if settings.context == "window":
            recent = self.counted[-settings.window :]
        else:
            recent = self.counted[self.summarised :]
        messages = self._annotated_first_messages()
        if len(recent) == len(self.counted):
            messages += self.counted_messages
        else:
            messages += [message for transition in recent for message in transition.messages]
        messages += [message for transition in self.open_retries for message in transition.messages]
        if not self.transitions:
            return [], messages
        first_new = len(messages) - len(self.transitions[-1].observation)
        return messages[:first_new], messages[first_new:]

    def as_text(self, transitions: Sequence[Transition] | None = None) -> str:
        """The opening and some transitions, by default the counted ones, for an auxiliary call to read."""
        if transitions is None:
            transitions = self.counted
        lines = [message.text for message in self.first_messages[-1:]]
        for transition in transitions:
            lines.append(f"> {transition.line}")
            lines += [message.text for message in transition.observation]
        return "\n".join(filter(None, lines))

    def _annotated_first_messages(self) -> list[Message]:
        """The first messages, with any reflections, plan and summary."""
        messages = list(self.first_messages)
        if self.reflections:
            # They join the instructions. After the task, a small model would go on reflecting and not act.
            lines = [f"After an earlier try you noted: {reflection}" for reflection in self.reflections]
            if messages and messages[0].speaker == "system":
                lines.insert(0, messages.pop(0).text)
            messages.insert(0, Message.of("system", "\n".join(lines)))
        notes = []
        if self.plan:
            notes.append(f"Your plan: {self.plan}")
        if self.summary:
            notes.append(f"So far: {self.summary}")
        if notes:
            messages[-1] = messages[-1].with_text("\n".join([messages[-1].text, *notes]))
        return messages


@dataclass(frozen=True)
class ForkPoint:
    """All that it takes to go on from a point in an attempt, any number of times."""

    history: History
    conversation: Conversation
    conversation_messages: tuple[Message, ...] = ()  # all that the conversation holds
    snapshot: object | None = None  # of the environment; without one, the actions are replayed

    @property
    def seed(self) -> int:
        return self.history.seed


class PlayerState(NamedTuple):
    """One player of a team, between two rounds."""

    last_ask: Ask
    point: ForkPoint
    last_round: int  # in which it was asked
    ending: Ending | None


@dataclass(frozen=True)
class TeamForkPoint:
    """All that it takes to go on from the start of one of a team's rounds."""

    seed: int
    actions: tuple[Action, ...]  # of all players so far
    round: TeamRound
    players: tuple[PlayerState, ...]


ForkPoints = dict[int, ForkPoint | TeamForkPoint]  # by the number of turns before each
