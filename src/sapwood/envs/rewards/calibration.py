"""A small experiment on the reward functions: right and wrong answers to a few tasks, written in many ways.

It shows what no signature does: the scale of each function, the form in which they accept an answer, and
whether they want messages or text, with the prompt or without.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from sapwood.chat.reasoning import without_reasoning
from sapwood.core.env import Action
from sapwood.core.episode import Failure
from sapwood.core.task import Task
from sapwood.envs.rewards.functions import Rewards
from sapwood.envs.rewards.inputs import PROMPT_FORMATS, Presentation, Reply, has_chat_prompt
from sapwood.envs.rewards.references import (
    COMMON_FORMS,
    REFERENCE,
    AnswerForm,
    answers_in,
    own_forms,
    wrong_answer,
)
from sapwood.envs.rewards.results import Verdict
from sapwood.envs.rewards.signatures import Trl, Verl

CALIBRATION_TASKS = 4
MAX_TRIED_FORMS = 3
MAX_PLACES = 3  # of an answer within a task
NONSENSE = "I am not sure."
_ANY_ANSWER = "42"  # for a task without one: it still shows which presentation the functions accept

Ask = Callable[[Sequence[Reply], Presentation], Awaitable[list[Verdict]]]


@dataclass(frozen=True)
class Trial:
    """What right and wrong answers in one form earned, task by task."""

    presentation: Presentation
    form: AnswerForm
    right: Sequence[Verdict]
    wrong: Sequence[Verdict]

    @property
    def scored(self) -> float:
        """The share of the right answers on which no function failed."""
        return fmean(not isinstance(verdict, Failure) for verdict in self.right)

    @property
    def reward(self) -> float:
        return _mean_total(self.right)

    @property
    def margin(self) -> float:
        """Of right answers over wrong ones."""
        return round(self.reward - _mean_total(self.wrong), 6)

    @property
    def is_out(self) -> bool:
        """Whether the functions failed on all, for a reason that other replies would not change."""
        verdicts = (*self.right, *self.wrong)
        return all(isinstance(verdict, Failure) and not verdict.is_of_reply for verdict in verdicts)


@dataclass(frozen=True)
class Calibration:
    tasks: Sequence[Task]
    best: Trial  # in which right answers stood out most
    plain: Trial  # of the bare answer
    nonsense: Sequence[Verdict] = ()  # these two are by task too
    empty: Sequence[Verdict] = ()


async def calibrate(rewards: Rewards, tasks: Sequence[Task], ask: Ask) -> Calibration:
    tasks = tasks[:CALIBRATION_TASKS]
    places = _places(rewards, tasks[0])
    (plain,) = await _try([AnswerForm(places[0])], Presentation(), tasks, ask)
    if plain.is_out:
        return Calibration(tasks, plain, plain)
    best = await _search(rewards, places, tasks, ask)
    replies = [_reply(task, text) for text in (NONSENSE, "") for task in tasks]
    verdicts = await ask(replies, best.presentation)
    return Calibration(tasks, best, plain, nonsense=verdicts[: len(tasks)], empty=verdicts[len(tasks) :])


async def _search(rewards: Rewards, places: Sequence[str], tasks: Sequence[Task], ask: Ask) -> Trial:
    """Over forms and presentations. The plainest wins a tie."""
    affixes = [*COMMON_FORMS, *own_forms(rewards.strings)]
    forms = [AnswerForm(place, before, after) for place in places for before, after in affixes]

    async def best_form(presentation: Presentation) -> Trial:
        promising = await _promising(forms, presentation, tasks[0], ask)
        return max(await _try(promising, presentation, tasks, ask), key=_rank)

    best = await best_form(Presentation())
    expected = _expected_presentations(rewards)
    for presentation in expected:
        trial = await best_form(presentation)
        if _rank(trial) > _rank(best) or (_rank(trial) == _rank(best) and best.presentation not in expected):
            best = trial
    if best.margin > 0 or best.presentation in expected:
        return best
    for presentation in _other_presentations(rewards, tasks[0]):
        trial = await best_form(presentation)
        # A higher reward alone is no reason: a function may simply pay for the prompt's own words.
        if (trial.scored, trial.margin) > (best.scored, max(0.0, best.margin)):
            best = trial
    return best


def _rank(trial: Trial) -> tuple[float, float, float]:
    return trial.scored, trial.margin, trial.reward


def _places(rewards: Rewards, task: Task) -> list[str]:
    """Where the answer may be. Of two places with the same text, the first stands for both."""
    asked = {f"column {column.name}" for column in rewards.columns() if column.name != "question"}
    by_text: dict[str, str] = {}
    for place, text in answers_in(task).items():
        is_a_column = place.startswith("column ")
        is_a_dict = text.startswith("{'")
        if (place in (*asked, REFERENCE) or not is_a_column) and not is_a_dict:
            by_text.setdefault(text, place)
    return list(by_text.values())[:MAX_PLACES] or ["answer"]


def _expected_presentations(rewards: Rewards) -> list[Presentation]:
    """With the prompt in each format whose marker the code looks for, as TinyZero's graders do."""
    if not rewards.follow(Verl):
        return []
    operands = [text.replace("\\", "") for text in rewards.sought_strings]
    whole = {text.strip() for text in rewards.strings}  # as a constant that names the marker
    sought = [
        one for one in PROMPT_FORMATS if one.marker in whole or any(one.marker in text for text in operands)
    ]
    return [Presentation(prompt_format=one) for one in sought]


def _other_presentations(rewards: Rewards, task: Task) -> list[Presentation]:
    others = []
    if rewards.follow(Trl):
        others.append(Presentation(as_messages=not has_chat_prompt(task)))
    if rewards.follow(Verl):  # Search-R1's grader counts on the example answer in its prompt
        others.append(Presentation(prompt_format=PROMPT_FORMATS[0]))
    return others


async def _promising(
    forms: Sequence[AnswerForm], presentation: Presentation, task: Task, ask: Ask
) -> list[AnswerForm]:
    """Those in which one right answer earns most. Of forms that earn the same, the first stands for all."""
    answers = answers_in(task)
    replies = [_reply(task, form.around(answers.get(form.place, _ANY_ANSWER))) for form in forms]
    by_reward: dict[float, AnswerForm] = {}
    for form, verdict in zip(forms, await ask(replies, presentation), strict=True):
        if not isinstance(verdict, Failure):
            by_reward.setdefault(_mean_total([verdict]), form)
    highest = sorted(by_reward, reverse=True)[:MAX_TRIED_FORMS]
    return [by_reward[reward] for reward in highest] or [forms[0]]


async def _try(
    forms: Sequence[AnswerForm], presentation: Presentation, tasks: Sequence[Task], ask: Ask
) -> list[Trial]:
    replies = []
    for form in forms:
        for task in tasks:
            answer = answers_in(task).get(form.place, _ANY_ANSWER)
            replies.append(_reply(task, form.around(answer)))
            replies.append(_reply(task, form.around(wrong_answer(answer))))
    verdicts = await ask(replies, presentation)
    size = 2 * len(tasks)
    trials = []
    for index, form in enumerate(forms):
        own = verdicts[index * size : (index + 1) * size]
        trials.append(Trial(presentation, form, right=own[::2], wrong=own[1::2]))
    return trials


def _reply(task: Task, text: str) -> Reply:
    return Reply(task, Action(without_reasoning(text), with_reasoning=text))


def _mean_total(verdicts: Sequence[Verdict]) -> float:
    """A failure earns nothing."""
    scored = [verdict for verdict in verdicts if not isinstance(verdict, Failure)]
    return sum(value.reward or 0.0 for values in scored for value in values.values()) / len(verdicts)
