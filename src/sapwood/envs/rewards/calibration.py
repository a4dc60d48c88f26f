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
from sapwood.envs.rewards.inputs import PROMPT_FORMATS, InputFormat, Reply, has_chat_prompt
from sapwood.envs.rewards.references import (
    COMMON_FORMS,
    REFERENCE,
    AnswerForm,
    answers_in,
    own_forms,
    wrong_answer,
)
from sapwood.envs.rewards.results import ReplyResult
from sapwood.envs.rewards.signatures import TrlSignature, VerlSignature

CALIBRATION_TASKS = 4
MAX_TRIED_FORMS = 3
MAX_PLACES = 3  # of an answer within a task
NONSENSE = "I am not sure."
_ANY_ANSWER = "42"  # for a task without one: it still shows which input format the functions accept

ScoreReplies = Callable[[Sequence[Reply], InputFormat], Awaitable[list[ReplyResult]]]


@dataclass(frozen=True)
class FormTrial:
    """What right and wrong answers in one form earned, task by task."""

    input_format: InputFormat
    form: AnswerForm
    right: Sequence[ReplyResult]
    wrong: Sequence[ReplyResult]

    @property
    def scored(self) -> float:
        """The share of the right answers on which no function failed."""
        return fmean(not isinstance(result, Failure) for result in self.right)

    @property
    def reward(self) -> float:
        return _mean_total(self.right)

    @property
    def margin(self) -> float:
        """How much more right answers earned than wrong ones. It is rounded, so that noise breaks no tie."""
        return round(self.reward - _mean_total(self.wrong), 6)

    @property
    def is_outage(self) -> bool:
        """Whether the functions failed on all, for a reason that other replies would not change."""
        results = (*self.right, *self.wrong)
        return all(isinstance(result, Failure) and not result.is_of_reply for result in results)


@dataclass(frozen=True)
class Calibration:
    """The results of the experiment."""

    tasks: Sequence[Task]
    best: FormTrial  # in which right answers stood out most
    plain: FormTrial  # of the bare answer
    nonsense: Sequence[ReplyResult] = ()  # these two are by task too
    empty: Sequence[ReplyResult] = ()


async def calibrate(rewards: Rewards, tasks: Sequence[Task], score_replies: ScoreReplies) -> Calibration:
    """Find the input format and the form of answer in which right answers stand out most."""
    tasks = tasks[:CALIBRATION_TASKS]
    places = _places(rewards, tasks[0])
    (plain,) = await _try([AnswerForm(places[0])], InputFormat(), tasks, score_replies)
    if plain.is_outage:  # other forms would fail alike, each after its time-out
        return Calibration(tasks, plain, plain)
    best = await _search(rewards, places, tasks, score_replies)
    replies = [_reply(task, text) for text in (NONSENSE, "") for task in tasks]
    results = await score_replies(replies, best.input_format)
    return Calibration(tasks, best, plain, nonsense=results[: len(tasks)], empty=results[len(tasks) :])


async def _search(
    rewards: Rewards, places: Sequence[str], tasks: Sequence[Task], score_replies: ScoreReplies
) -> FormTrial:
    """Search over forms and input formats. The plainest wins a tie."""
    affixes = [*COMMON_FORMS, *own_forms(rewards.strings)]
    forms = [AnswerForm(place, before, after) for place in places for before, after in affixes]

    async def best_form(input_format: InputFormat) -> FormTrial:
        # One answer sifts the many forms, and only the best few are tried on every task.
        promising = await _promising(forms, input_format, tasks[0], score_replies)
        trials = await _try(promising, input_format, tasks, score_replies)
        return max(trials, key=_rank)

    best = await best_form(InputFormat())
    expected = _expected_formats(rewards)
    # A format that the code looks for wins even a tie against the default.
    for input_format in expected:
        trial = await best_form(input_format)
        if _rank(trial) > _rank(best) or (_rank(trial) == _rank(best) and best.input_format not in expected):
            best = trial
    if best.margin > 0 or best.input_format in expected:
        return best
    for input_format in _other_formats(rewards, tasks[0]):
        trial = await best_form(input_format)
        # A higher reward alone is no reason: a function may simply pay for the prompt's own words.
        if (trial.scored, trial.margin) > (best.scored, max(0.0, best.margin)):
            best = trial
    return best


def _rank(trial: FormTrial) -> tuple[float, float, float]:
    return trial.scored, trial.margin, trial.reward


def _places(rewards: Rewards, task: Task) -> list[str]:
    """Where the answer may be. Of two places with the same text, the first stands for both."""
    needed = {f"column {column.name}" for column in rewards.columns() if column.name != "question"}
    by_text: dict[str, str] = {}
    for place, text in answers_in(task).items():
        is_a_column = place.startswith("column ")
        is_a_dict = text.startswith("{'")
        if (place in (*needed, REFERENCE) or not is_a_column) and not is_a_dict:
            by_text.setdefault(text, place)
    return list(by_text.values())[:MAX_PLACES] or ["answer"]


def _expected_formats(rewards: Rewards) -> list[InputFormat]:
    """The input formats whose chat marker the code looks for, as TinyZero's graders do."""
    if not rewards.uses_convention(VerlSignature):
        return []
    operands = [text.replace("\\", "") for text in rewards.sought_strings]
    constants = {text.strip() for text in rewards.strings}  # a constant may name the marker
    return [
        InputFormat(prompt_format=prompt_format)
        for prompt_format in PROMPT_FORMATS
        if prompt_format.marker in constants or any(prompt_format.marker in text for text in operands)
    ]


def _other_formats(rewards: Rewards, task: Task) -> list[InputFormat]:
    others = []
    if rewards.uses_convention(TrlSignature):
        others.append(InputFormat(as_messages=not has_chat_prompt(task)))
    # Search-R1's grader counts on the example answer in its prompt.
    if rewards.uses_convention(VerlSignature):
        others.append(InputFormat(prompt_format=PROMPT_FORMATS[0]))
    return others


async def _promising(
    forms: Sequence[AnswerForm], input_format: InputFormat, task: Task, score_replies: ScoreReplies
) -> list[AnswerForm]:
    """The forms in which one right answer earns most. Of those that tie, the first stands for all."""
    answers = answers_in(task)
    replies = [_reply(task, form.around(answers.get(form.place, _ANY_ANSWER))) for form in forms]
    by_reward: dict[float, AnswerForm] = {}
    for form, result in zip(forms, await score_replies(replies, input_format), strict=True):
        if not isinstance(result, Failure):
            by_reward.setdefault(_mean_total([result]), form)
    highest = sorted(by_reward, reverse=True)[:MAX_TRIED_FORMS]
    return [by_reward[reward] for reward in highest] or [forms[0]]


async def _try(
    forms: Sequence[AnswerForm], input_format: InputFormat, tasks: Sequence[Task], score_replies: ScoreReplies
) -> list[FormTrial]:
    """Score a right and a wrong answer to each task in each form, all in one batch."""
    replies = []
    for form in forms:
        for task in tasks:
            answer = answers_in(task).get(form.place, _ANY_ANSWER)
            replies.append(_reply(task, form.around(answer)))
            replies.append(_reply(task, form.around(wrong_answer(answer))))
    results = await score_replies(replies, input_format)
    per_form = 2 * len(tasks)
    trials = []
    for index, form in enumerate(forms):
        pairs = results[index * per_form : (index + 1) * per_form]
        trials.append(FormTrial(input_format, form, right=pairs[::2], wrong=pairs[1::2]))
    return trials


def _reply(task: Task, text: str) -> Reply:
    return Reply(task, Action(without_reasoning(text), with_reasoning=text))


def _mean_total(results: Sequence[ReplyResult]) -> float:
    """The mean sum of all functions' rewards. A failure earns nothing."""
    scored = [result for result in results if not isinstance(result, Failure)]
    return sum(value.reward or 0.0 for values in scored for value in values.values()) / len(results)
