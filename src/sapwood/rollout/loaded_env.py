"""One environment of a run, ready for any model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.endpoint import Endpoint
from sapwood.chat.images import tokenizer_of
from sapwood.chat.native import native_format
from sapwood.config.harness import HarnessSettings
from sapwood.core.errors import InputError
from sapwood.core.sampling import Sampler
from sapwood.core.task import Task, sample_tasks
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.pool import EnvPool
from sapwood.envs.qa import QA
from sapwood.envs.rewards.calibration import CALIBRATION_TASKS
from sapwood.envs.scripted import ScriptedEpisode, is_guessed, play_reference
from sapwood.envs.teams import Team
from sapwood.harness.endpoint_client import EndpointClient
from sapwood.harness.harness import Harness
from sapwood.harness.prompt import Prompt, build_prompt
from sapwood.harness.token_client import TokenClient
from sapwood.proxy.function import HarnessFunction
from sapwood.proxy.harness import FunctionHarness


@dataclass(frozen=True)
class LoadedEnv:
    label: str  # empty for a run's only environment
    tasks: TaskSet
    pool: EnvPool
    function: HarnessFunction | None = None  # `harness.function`
    examples: Sequence[ScriptedEpisode] = ()
    role: str = ""  # if it is a team as that role sees it

    @property
    def team(self) -> Team | None:
        return self.tasks.env if isinstance(self.tasks.env, Team) else None

    @property
    def weight(self) -> float:
        return self.tasks.source.settings.weight

    def prompt(self, settings: HarnessSettings, native: str) -> Prompt:
        if not (self.team and self.role):
            return build_prompt(self.tasks.env, self.examples, settings, native)
        shown = list[ScriptedEpisode]()
        for played in self.examples:  # as the role's first player had each
            players = [one.ask.player for one in played.exchanges if one.ask and one.ask.role == self.role]
            shown += map(played.of_player, players[:1])
        return build_prompt(self.team.as_role(self.role), shown, settings, native)

    def local_harness(
        self,
        settings: HarnessSettings,
        processor: Any,
        sampler: Sampler,
        context_limit: int,
        stop_ids: Iterable[int] = (),
    ) -> Harness:
        prompt = self.prompt(settings, native_format(tokenizer_of(processor)))
        client = TokenClient.of(settings, processor, sampler, context_limit, stop_ids, prompt.schemas)
        if self.function and settings.function:
            return FunctionHarness(settings, prompt, client, self.function)
        return Harness(settings, prompt, client)

    async def endpoint_harness(self, settings: HarnessSettings, endpoint: Endpoint) -> Harness:
        """A server does its own formatting, so to us all formats but `line` are the same."""
        asked = settings.tool_format
        prompt = self.prompt(settings.model_copy(update={"tool_format": "hermes"}), "hermes")
        if not self.prompt(settings, "hermes").schemas:
            prompt = self.prompt(settings, "line")
        elif cause := await endpoint.why_no_tools(prompt.schemas):
            if asked != "auto":
                raise InputError(
                    f"The server does not show tools to its model: {cause}. Set harness.tool_format=line."
                )
            endpoint.announce_line_format(cause)
            prompt = self.prompt(settings, "line")
        return Harness(settings, prompt, EndpointClient(settings, endpoint, prompt.call_format))

    async def calibrate(self, steps: int, group_size: int) -> None:
        """Try the reward functions, if there are any, before a model loads."""
        env, grader = self.tasks.env, self.pool.grader
        if grader and isinstance(env, QA):
            grader.trainer_state.max_steps = steps
            grader.group_size = group_size
            await grader.calibrate(
                sample_tasks(self.tasks.split("train") or self.tasks.tasks, CALIBRATION_TASKS)
            )
            env.answer_form = grader.answer_form

    async def close(self) -> None:
        if self.function:
            await self.function.close()
        await self.pool.close()
        await self.tasks.close()
        for model in self.tasks.source.models:
            await model.close()

    async def demonstrate(self, task: Task) -> ScriptedEpisode:
        """Play the task's reference solution, and insist that it earns full success if that can be known."""
        played = await play_reference(task, self.tasks.env, self.pool)
        if played and (played.solved or is_guessed(task, self.pool) or played.has_no_success):
            return played
        problem = (
            played.verdict
            if played
            else "is missing: worked examples and model.name=tiny need reference(task)"
        )
        raise InputError(
            f"The reference solution of task {task.id} {problem}. Mend the environment.", "tasks"
        )
