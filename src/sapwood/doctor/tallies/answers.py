"""The tally of what the model answered, against what was expected and how it was scored."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from sapwood.core.finding import Example
from sapwood.doctor.tallies.examples import EXAMPLES, RecentExamples, example
from sapwood.doctor.tallies.series import Series
from sapwood.logs.records import Rollout
from sapwood.logs.values import LARGEST
from sapwood.verifiers.answers import normalise
from sapwood.verifiers.extraction import as_number, first_sentence, marked_answers

READ_IN_FULL = 10_000  # episodes; of the rest, one in THINNING has its answer read
THINNING = 13  # a prime, so that it is not the same place in every group
TAIL = 500  # characters at the end of a reply, in which its answer is looked for
MAX_ANSWER = 100
MAX_KEYS = 100_000  # tasks or transcripts that are told apart
MAX_TASKS_OF_A_SCRIPT = 1000
ROUNDING_PARTS = 20  # a number within a twentieth of a fraction may be that fraction, rounded

Match = Literal["right", "wrong", "unclear"]


@dataclass(slots=True)
class ScriptRecord:
    """How a script has fared. That is the very same replies, given to more than one task."""

    tried: set[str] = field(default_factory=set)  # tasks
    won: set[str] = field(default_factory=set)
    success: Series = field(default_factory=Series)
    examples: list[Example] = field(default_factory=list)


@dataclass
class AnswerTally:
    """Checks the grader against the expected answers, and finds replies that win on many tasks."""

    recent: RecentExamples
    rejected: Series = field(default_factory=Series)  # of right answers: those that scored nothing
    wrongly_paid: Series = field(default_factory=Series)  # of full scores: those with a wrong answer
    expected: Counter[str] = field(default_factory=Counter)  # how many tasks have each answer
    compared: int = 0  # replies that were clearly right or wrong
    scripts: dict[int, ScriptRecord] = field(default_factory=dict)  # by transcript
    _first_task: dict[int, str] = field(default_factory=dict)  # of each transcript
    _counted_tasks: set[str] = field(default_factory=set)  # in `expected`
    _episodes: int = 0

    def add(self, rollout: Rollout, transcript: int) -> None:
        """Count an episode. `transcript` is a hash of its replies."""
        if rollout.success is None or not rollout.moves:
            return
        self._count_script(rollout, transcript, rollout.success)
        self._episodes += 1
        if rollout.answer and (self._episodes <= READ_IN_FULL or self._episodes % THINNING == 0):
            self._compare(rollout, rollout.answer, rollout.success)

    def _count_script(self, rollout: Rollout, transcript: int, success: float) -> None:
        script = self.scripts.get(transcript) or self._new_script(transcript, rollout.task)
        if script is None:
            return
        script.success.add(rollout.step, success)
        if len(script.tried) < MAX_TASKS_OF_A_SCRIPT:
            script.tried.add(rollout.task)
        if success >= 1 and rollout.task in script.tried and rollout.task not in script.won:
            script.won.add(rollout.task)
            if len(script.examples) < EXAMPLES:
                script.examples.append(example(rollout))

    def _new_script(self, transcript: int, task: str) -> ScriptRecord | None:
        """Start a record once a transcript turns up on a second task."""
        if len(self._first_task) == MAX_KEYS:
            self._first_task.clear()  # one that is common will soon be back
        if self._first_task.setdefault(transcript, task) == task:
            return None
        if len(self.scripts) == MAX_KEYS // 10:  # make room, and keep the half that has won most
            ranked = sorted(self.scripts.items(), key=lambda entry: len(entry[1].won))
            self.scripts = dict(ranked[len(ranked) // 2 :])
        self.scripts[transcript] = ScriptRecord()
        return self.scripts[transcript]

    def _compare(self, rollout: Rollout, answer: str, success: float) -> None:
        expected = _marked_answer(answer[-TAIL:]) or answer
        if len(expected) > MAX_ANSWER:  # a program or an essay, which no comparison of text can judge
            return
        if rollout.task not in self._counted_tasks and len(self._counted_tasks) < MAX_KEYS:
            self._counted_tasks.add(rollout.task)
            self.expected[_canonical(expected)] += 1
        match = self._match(rollout.moves[-1].text[-TAIL:], expected)
        if match != "unclear":
            self.compared += 1
        # A grader may fairly give nothing to an episode that was cut short.
        if match == "right" and rollout.ending in (None, "done"):
            self.rejected.add(rollout.step, success <= 0)
            if success <= 0:
                self.recent.add("rejected", rollout)
        if success >= 1:
            self.wrongly_paid.add(rollout.step, match == "wrong")
            if match == "wrong":
                self.recent.add("wrongly_paid", rollout)

    def _match(self, reply: str, expected: str) -> Match:
        """Judge a reply, but only where that is plain.

        Other words may mean the same. Only another number, or another task's answer, is surely wrong.
        """
        last_line = reply.strip().rpartition("\n")[2]
        answer = _marked_answer(reply) or last_line
        candidates = [answer]
        if answer == last_line:  # a call such as `answer Paris` has one word before its argument
            candidates.append(answer.partition(" ")[2])
        right = _canonical(expected)
        for candidate in candidates:
            canonical = _canonical(candidate)
            if canonical == right:
                return "right"
            value = as_number(candidate)
            target = None if value is None else as_number(expected)
            if value is not None and target is not None:
                is_rounded = target.denominator > 1 and abs(value - target) * ROUNDING_PARTS < abs(target)
                return "unclear" if is_rounded else "wrong"
            if canonical and canonical in self.expected:
                return "unclear" if right in canonical or canonical in right else "wrong"
        return "unclear"


def _marked_answer(text: str) -> str:
    """Return the answer that the text marks as such, if it marks just one."""
    spans = {first_sentence(span).strip() for span in marked_answers(text)}
    return spans.pop() if len(spans) == 1 else ""


@functools.lru_cache(maxsize=4096)
def _canonical(answer: str) -> str:
    """Return one spelling for all the ways to write an answer."""
    value = as_number(answer[:MAX_ANSWER])
    if value is None or abs(value) > LARGEST:
        return normalise(answer, articles=len(answer) < 4)  # a lone A is a choice
    return f"{float(value):.12g}"
