"""One question from a file, one reply, and a verifier."""

from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import PositiveFloat

from sapwood import verifiers
from sapwood.chat.models import ChatModel
from sapwood.core.env import Action, Env, Opening, Step
from sapwood.core.episode import Score
from sapwood.core.errors import InputError
from sapwood.core.task import Column, Task
from sapwood.envs.questions import answer_of, as_opening, compare, question_columns
from sapwood.envs.rewards import Reply, Rewards
from sapwood.envs.rewards.functions import CallResult
from sapwood.envs.rewards.references import REFERENCE, AnswerForm
from sapwood.envs.rewards.signatures import RewardCall
from sapwood.verifiers.answers import final_answer


class QA(Env):
    """Asks a question, and scores the reply with a built-in verifier, a judge or reward functions."""

    def __init__(
        self,
        verifier: Literal["exact", "numeric", "math", "judge"] | Rewards = "exact",
        success: str | None = None,
        full_reward: PositiveFloat | None = None,
        judge: ChatModel | None = None,
        rubric: list[str] | dict[str, PositiveFloat] | None = None,
    ) -> None:
        """`success` and `full_reward` are read by the `RewardGrader` that calls the reward functions."""
        if (verifier == "judge") != (judge is not None) or (rubric and not judge):
            raise InputError(
                "env.verifier=judge and env.judge go together, and env.rubric needs both. Set them."
            )
        if success and not isinstance(verifier, Rewards):
            raise InputError("env.success names one of your reward functions, and there are none. Remove it.")
        self.verifier = verifier
        self.judge = judge
        self.rubric = rubric or ["The response gives the same answer as the reference answer."]
        self.action = Action("")
        self.answer_form = AnswerForm()  # until calibration finds the one that the reward functions want
        if isinstance(verifier, Rewards):
            self.accepts_cut_replies = True  # or a cut would escape a penalty on length
            self.columns = _columns_for(verifier)
        else:
            self.columns = question_columns(needs_answer=not rubric, verifier=verifier)

    def reset(self, task: Task, seed: int) -> Opening:
        return as_opening(task)

    def step(self, action: Action) -> Step:
        self.action = action
        return Step(done=True)

    def verify(self, task: Task) -> Score | Reply | Awaitable[Score | Reply]:  # type: ignore[override]
        if isinstance(self.verifier, Rewards):
            return Reply(task, self.action)  # to be scored with the rest of its batch
        if self.judge:
            question = str(task.data["question"])
            expected = answer_of(task)
            return verifiers.judge(
                self.judge, self.rubric, task=question, reply=self.action.text, expected=expected
            )
        return compare(self.verifier, self.action.text, task)

    def call_reward(self, call: RewardCall) -> CallResult | Awaitable[CallResult]:
        """Call one reward function. The grader sends this to wherever the user's code runs."""
        assert isinstance(self.verifier, Rewards)
        return self.verifier.functions[call.function](call)

    def reference(self, task: Task) -> Sequence[str] | None:
        solution = task.data.get("reference")
        if solution is None or self.answer_form.place == REFERENCE:
            solution = self.answer_form.right(task)
        return None if solution is None else [str(solution)]

    def expected(self, task: Task) -> str | None:
        answer = answer_of(task)
        return None if answer is None else final_answer(answer)


def _columns_for(rewards: Rewards) -> list[Column]:
    """The columns of a question, and any others that the reward functions need."""
    needed = {column.name: column for column in rewards.columns()}
    columns = question_columns(needs_answer="answer" in needed, verifier="own")
    for index, column in enumerate(columns):
        if column.name == "answer" and "answer" in needed:
            columns[index] = replace(column, may_be_empty=needed["answer"].may_be_empty)
    declared = {column.name for column in columns}
    return [*columns, *(column for name, column in needed.items() if name not in declared)]
