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
from sapwood.tasks.browser.installed import page_file, program
from sapwood.tasks.browser.pool import HEIGHT, POOL, WIDTH
from sapwood.tasks.browser.problems import PageProblem, page_problems
from sapwood.tasks.browser.solutions import quoted
from sapwood.tasks.browser.tab import KEYS, BadAction, Tab

EXAMPLES = 2
MAX_SEEDS = 100_000
_TARGET = {"target": "What to act on"}


class Browser(Env):
    """One MiniWoB++ page. A task is a seed of the page's own generator, and the page gives the verdict."""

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
        program()  # raises now if there is no Chromium
        self.page = page
        self.file = page_file(page)
        self.seeds = seeds
        self.uses_screenshots = observe == "screenshot"
        if self.uses_screenshots:
            require("PIL", "vision")
            target = f"a point X,Y of its {WIDTH} by {HEIGHT} pixels"
        else:
            target = "a number after #"
        self.instructions = (
            "Do the task on the page. Reply with click TARGET, type TARGET [TEXT], select TARGET OPTION or "
            f"press KEY. A target is {target}."
        )
        self.tab = Tab(with_screenshots=self.uses_screenshots)

    async def reset(self, task: Task, seed: int) -> Content:
        await self.tab.open(self.file, int(task.data["seed"]))
        view = self.tab.view
        return [view.screenshot, view.goal] if view.screenshot else f"{view.goal}\n{view.text}"

    async def step(self, action: Action) -> Step:
        return join_steps([await self._call(call) for call in action.calls])

    def verify(self, task: Task) -> Score:
        reward = self.tab.view.reward or 0.0
        shaping = {"partial": reward} if 0 < reward < 1 else {}
        return Score(float(reward >= 1), shaping)

    def allowed_actions(self) -> list[ToolCall]:
        """List a call for each target. What can be typed is what the goal quotes, or else its words."""
        view = self.tab.view
        texts = quoted(view.goal) or [word.strip(".,:") for word in view.goal.split()]
        calls = []
        for target in view.targets:
            address = target.address(self.uses_screenshots)
            if not address:
                continue
            options = [option for option in target.options if option]
            if options:
                calls += [ToolCall("select", {"target": address, "option": option}) for option in options]
            else:
                calls.append(ToolCall("click", {"target": address}))
            if target.takes_text:
                calls += [
                    ToolCall("type", {"target": address, "text": text}) for text in dict.fromkeys(texts)
                ]
        return calls or [ToolCall("press", {"key": key}) for key in KEYS]

    async def close(self) -> None:
        """Give the page back. The instance that never plays is closed last, so it ends the browsers."""
        if self.tab.has_been_opened:
            await self.tab.aclose()
        else:
            await asyncio.wrap_future(POOL.submit(POOL.close_unused()))

    def tasks(self) -> Iterator[Task]:
        shown = {task.data["opening"] for task in self.examples()}
        return (_task(problem) for problem in self._problems if problem.opening not in shown)

    def examples(self) -> Sequence[Task]:
        """Use only problems that no other seed makes, so that a page with few of them keeps them all."""
        counts = Counter(problem.opening for problem in self._problems)
        unique = [problem for problem in self._problems if problem.solution and counts[problem.opening] == 1]
        return [_task(problem) for problem in unique[: min(EXAMPLES, self.seeds - 1)]]

    def reference(self, task: Task) -> Sequence[str] | None:
        return task.data.get("solution")

    @functools.cached_property
    def _problems(self) -> list[PageProblem]:
        return page_problems(self.page, self.seeds, self.uses_screenshots)

    async def _call(self, call: ToolCall) -> Step:
        (tool,) = (tool for tool in self.tools if tool.name == call.name)
        arguments = [call.arguments.get(name, "") for name in tool.parameters]
        try:
            if self.tab.view.reward is None:  # or an earlier call of this reply has ended the episode
                await self.tab.act(call.name, *arguments)
        except BadAction as refusal:
            return Step(str(refusal), status="invalid")
        view = self.tab.view
        if view.reward is not None:
            return Step(done=True)
        return Step(images=[view.screenshot]) if view.screenshot else Step(view.text)


def _task(problem: PageProblem) -> Task:
    data = {"seed": problem.seed, "opening": problem.opening, "solution": list(problem.solution)}
    return Task(str(problem.seed), data)
