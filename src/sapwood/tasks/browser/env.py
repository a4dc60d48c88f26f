"""MiniWoB++: small web tasks, in headless Chromium."""

import asyncio
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from sapwood.core.env import Action, Content, Env, Step, Tool, ToolCall
from sapwood.core.episode import Score
from sapwood.core.extras import require
from sapwood.core.task import Column, Task
from sapwood.envs.tools import join_steps
from sapwood.tasks.browser.drawing import Drawn, drawn
from sapwood.tasks.browser.installed import page_file, program
from sapwood.tasks.browser.pool import HEIGHT, POOL, WIDTH
from sapwood.tasks.browser.solutions import quoted
from sapwood.tasks.browser.tab import KEYS, BadAction, Tab

EXAMPLES = 2
MAX_SEEDS = 100_000
_TARGET = {"target": "What to act on"}


class Browser(Env):
    """A task is a seed of one page's own generator, and the page gives the verdict."""

    tools = (
        Tool("click", "Click on something.", _TARGET),
        Tool("type", "Replace the text of a field.", {**_TARGET, "text": "One line"}, optional=["text"]),
        Tool("select", "Choose from a list, or toggle one of several.", {**_TARGET, "option": "Its text"}),
        Tool("press", "Press a key.", {"key": {"type": "string", "enum": list(KEYS)}}),
    )
    # Seeds that look the same at the start stay in one split.
    columns = (Column("seed"), Column("opening", required=False, identifies=True))

    def __init__(
        self,
        page: str = "choose-list",
        observe: Literal["text", "screenshot"] = "text",
        seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] = 500,
    ) -> None:
        program()
        self.page, self.file, self.seeds = page, page_file(page), seeds
        self.by_sight = observe == "screenshot"
        if self.by_sight:
            require("PIL", "vision")
        target = f"a point X,Y of its {WIDTH} by {HEIGHT} pixels" if self.by_sight else "a number after #"
        self.instructions = (
            "Do the task on the page. Reply with click TARGET, type TARGET [TEXT], select TARGET OPTION or "
            f"press KEY. A target is {target}."
        )
        self.tab = Tab(with_screenshots=self.by_sight)

    async def reset(self, task: Task, seed: int) -> Content:
        await self.tab.open(self.file, int(task.data["seed"]))
        view = self.tab.view
        return [view.screenshot, view.goal] if view.screenshot else f"{view.goal}\n{view.text}"

    async def step(self, action: Action) -> Step:
        return join_steps([await self._carry_out(call) for call in action.calls])

    def verify(self, task: Task) -> Score:
        reward = self.tab.view.reward or 0.0
        return Score(float(reward >= 1), {"partial": reward} if 0 < reward < 1 else {})

    def allowed_actions(self) -> list[ToolCall]:
        """What can be typed is what the goal quotes, or else one of its words."""
        view, calls = self.tab.view, list[ToolCall]()
        texts = quoted(view.goal) or [word.strip(".,:") for word in view.goal.split()]
        for target in view.targets:
            if address := target.address(self.by_sight):
                at = {"target": address}
                choices = [ToolCall("select", {**at, "option": one}) for one in target.options if one]
                calls += choices or [ToolCall("click", at)]
                if target.takes_text:
                    calls += [ToolCall("type", {**at, "text": text}) for text in dict.fromkeys(texts)]
        return calls or [ToolCall("press", {"key": key}) for key in KEYS]

    async def close(self) -> None:
        """The instance that never plays is closed when the run ends, and takes the browsers with it."""
        if self.tab.has_been_opened:
            await self.tab.aclose()
        else:
            await asyncio.wrap_future(POOL.submit(POOL.close_unused()))

    def tasks(self) -> Iterator[Task]:
        shown = {task.data["opening"] for task in self.examples()}
        return (_task(problem) for problem in self._drawn if problem.opening not in shown)

    def examples(self) -> Sequence[Task]:
        """Only problems that no other seed makes, so that a page with few of them keeps them all."""
        counts = Counter(problem.opening for problem in self._drawn)
        single = [problem for problem in self._drawn if problem.solution and counts[problem.opening] == 1]
        return [_task(problem) for problem in single[: min(EXAMPLES, self.seeds - 1)]]

    def reference(self, task: Task) -> Sequence[str] | None:
        return task.data.get("solution")

    @functools.cached_property
    def _drawn(self) -> list[Drawn]:
        return drawn(self.page, self.seeds, self.by_sight)

    async def _carry_out(self, call: ToolCall) -> Step:
        (tool,) = (tool for tool in self.tools if tool.name == call.name)
        try:
            if self.tab.view.reward is None:  # or an earlier call of this reply has ended the episode
                await self.tab.act(call.name, *(call.arguments.get(name, "") for name in tool.parameters))
        except BadAction as refusal:
            return Step(str(refusal), status="invalid")
        if (view := self.tab.view).reward is not None:
            return Step(done=True)
        return Step(images=[view.screenshot]) if view.screenshot else Step(view.text)


def _task(problem: Drawn) -> Task:
    data = {"seed": problem.seed, "opening": problem.opening, "solution": list(problem.solution)}
    return Task(str(problem.seed), data)
