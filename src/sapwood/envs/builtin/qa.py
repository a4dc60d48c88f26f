"""One question from a file, one reply, and a verifier."""

from collections.abc import Awaitable, Sequence
from typing import Literal

from pydantic import PositiveFloat

from sapwood import verifiers
from sapwood.chat.models import ChatModel
from sapwood.core.env import Action, Env, Opening, Step
from sapwood.core.episode import Score
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.envs.questions import ANSWER, answer_of, as_opening, compare, question_columns
from sapwood.envs.rewards import Rewards
from sapwood.verifiers.answers import final_answer


class QA(Env):
    def __init__(
        self,
        verifier: Literal["exact", "numeric", "math", "judge"] | Rewards = "exact",
        full_reward: PositiveFloat = 1.0,
        judge: ChatModel | None = None,
        rubric: list[str] | dict[str, PositiveFloat] | None = None,
    ) -> None:
        if (verifier == "judge") != (judge is not None) or (rubric and not judge):
            raise InputError(
                "env.verifier=judge and env.judge go together, and env.rubric needs both. Set them."
            )
        self.verifier, self.full_reward, self.judge = verifier, full_reward, judge
        self.rubric = rubric or ["The response gives the same answer as the reference answer."]
        self.action = Action("")
        self.accepts_cut_replies = isinstance(verifier, Rewards)  # or a cut would escape a penalty on length
        wanted = verifier.columns() if isinstance(verifier, Rewards) else [] if rubric else [ANSWER]
        needs_answer = any(column.name == "answer" for column in wanted)
        others = [column for column in wanted if column.name not in ("question", "answer")]
        self.columns = [*question_columns(needs_answer=needs_answer), *others]

    def reset(self, task: Task, seed: int) -> Opening:
        return as_opening(task)

    def step(self, action: Action) -> Step:
        self.action = action
        return Step(done=True)

    def verify(self, task: Task) -> Score | Awaitable[Score]:
        if isinstance(self.verifier, Rewards):
            return self.verifier.score(self.verifier.start(self.action, task), self.full_reward)
        if self.judge:
            question, expected = str(task.data["question"]), answer_of(task)
            return verifiers.judge(
                self.judge, self.rubric, task=question, reply=self.action.text, expected=expected
            )
        return compare(self.verifier, self.action.text, task)

    def reference(self, task: Task) -> Sequence[str] | None:
        """A reward function may want more than the bare answer: give that in the column `reference`."""
        solution = task.data.get("reference", answer_of(task))
        return None if solution is None else [str(solution)]

    def expected(self, task: Task) -> str | None:
        return None if (answer := answer_of(task)) is None else final_answer(answer)
