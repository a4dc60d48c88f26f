"""What the model answered, against what was expected and what it was paid."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from sapwood.core.finding import Example
from sapwood.doctor.tallies.common import EXAMPLES, MAX_KEYS, Latest, Series, example
from sapwood.logs.records import Rollout
from sapwood.logs.values import LARGEST
from sapwood.verifiers.answers import normalise
from sapwood.verifiers.extraction import as_number, first_sentence, marked_answers

READ_IN_FULL = 10_000  # episodes; of the rest, one in THINNING has its answer read
THINNING = 13  # a prime, so that it is not the same place in every group
TAIL = 500
MAX_ANSWER = 100
MAX_TASKS_OF_A_SCRIPT = 1000

Match = Literal["right", "wrong", "unclear"]


@dataclass(slots=True)
class Script:
    """The very same replies, given to more than one task."""

    tried: set[str]
    won: set[str]
    plays: Series = field(default_factory=Series)  # its success
    examples: list[Example] = field(default_factory=list)


@dataclass
class Answers:
    latest: Latest
    rejected: Series = field(default_factory=Series)  # of right answers: those that scored nothing
    wrongly_paid: Series = field(default_factory=Series)  # of full scores: those with a wrong answer
    expected: Counter[str] = field(default_factory=Counter)  # how many tasks have each answer
    compared: int = 0  # replies that were clearly right or wrong
    scripts: dict[int, Script] = field(default_factory=dict)
    _first_task: dict[int, str] = field(default_factory=dict)
    _tasks: set[str] = field(default_factory=set)
    _seen: int = 0

    def add(self, rollout: Rollout, transcript: int) -> None:
        if rollout.success is None or not rollout.moves:
            return
        self._follow_script(rollout, transcript, rollout.success)
        self._seen += 1
        if rollout.answer and (self._seen <= READ_IN_FULL or self._seen % THINNING == 0):
            self._compare(rollout, rollout.answer, rollout.success)

    def _follow_script(self, rollout: Rollout, transcript: int, success: float) -> None:
        if (script := self.scripts.get(transcript)) is None:
            if len(self._first_task) == MAX_KEYS:
                self._first_task.clear()  # one that is common will soon be back
            if self._first_task.setdefault(transcript, rollout.task) == rollout.task:
                return
            if len(self.scripts) == MAX_KEYS // 10:
                ranked = sorted(self.scripts.items(), key=lambda entry: len(entry[1].won))
                self.scripts = dict(ranked[len(ranked) // 2 :])
            script = self.scripts[transcript] = Script(set(), set())
        script.plays.add(rollout.step, success)
        if len(script.tried) < MAX_TASKS_OF_A_SCRIPT:
            script.tried.add(rollout.task)
        if success >= 1 and rollout.task in script.tried and rollout.task not in script.won:
            script.won.add(rollout.task)
            if len(script.examples) < EXAMPLES:
                script.examples.append(example(rollout))

    def _compare(self, rollout: Rollout, answer: str, success: float) -> None:
        expected = _final(answer[-TAIL:]) or answer
        if len(expected) > MAX_ANSWER:  # a program or an essay, which no comparison of text can judge
            return
        if rollout.task not in self._tasks and len(self._tasks) < MAX_KEYS:
            self._tasks.add(rollout.task)
            self.expected[_plain(expected)] += 1
        match = self._match(rollout.moves[-1].text[-TAIL:], expected)
        self.compared += match != "unclear"
        if match == "right" and rollout.ending in (None, "done"):
            self.rejected.add(rollout.step, success <= 0)
            if success <= 0:
                self.latest.add("rejected", rollout)
        if success >= 1:
            self.wrongly_paid.add(rollout.step, match == "wrong")
            if match == "wrong":
                self.latest.add("wrongly_paid", rollout)

    def _match(self, reply: str, expected: str) -> Match:
        """Other words may mean the same. Only another number, or another task's answer, is surely wrong."""
        last_line = reply.strip().rpartition("\n")[2]
        given = _final(reply) or last_line
        right = _plain(expected)
        # A call such as `answer Paris` has one word before its argument.
        for reading in (given, given.partition(" ")[2]) if given == last_line else (given,):
            if (said := _plain(reading)) == right:
                return "right"
            if (value := as_number(reading)) is not None and (target := as_number(expected)) is not None:
                is_rounded = target.denominator > 1 and abs(value - target) * 20 < abs(target)
                return "unclear" if is_rounded else "wrong"
            if said and said in self.expected:
                return "unclear" if right in said or said in right else "wrong"
        return "unclear"


def _final(text: str) -> str:
    """The one answer that the text marks as such."""
    spans = {first_sentence(span).strip() for span in marked_answers(text)}
    return spans.pop() if len(spans) == 1 else ""


@functools.lru_cache(maxsize=4096)
def _plain(answer: str) -> str:
    value = as_number(answer[:MAX_ANSWER])
    if value is None or abs(value) > LARGEST:
        return normalise(answer, articles=len(answer) < 4)  # a lone A is a choice
    return f"{float(value):.12g}"
