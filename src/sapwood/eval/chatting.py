"""`sapwood chat`: the trained agent, in its own harness and with its tools, answers the user's message."""

import contextlib
import itertools
import textwrap
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sapwood.config.base import replace_keys
from sapwood.config.loader import load_recipe
from sapwood.config.placement import ClusterSettings, SamplerSettings
from sapwood.config.settings import Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Ending, Episode, Score
from sapwood.core.errors import InputError, RunError, suggest
from sapwood.core.message import Message, images_in
from sapwood.core.task import Task
from sapwood.core.text import printable
from sapwood.envs.layers.base import EnvWrapper
from sapwood.envs.layers.stack import LayeredTask
from sapwood.envs.live import EpisodeEnv
from sapwood.eval.check_report import ShownMessage
from sapwood.rollout.task_order import RolloutRequest
from sapwood.runs.checkpoint_paths import checkpoint_at, path_of_run, run_of_checkpoint
from sapwood.runs.folder import RunFolder
from sapwood.runtime.checks import refuse_teams
from sapwood.runtime.commits import at_its_commit
from sapwood.runtime.context import RunContext
from sapwood.runtime.lifecycle import open_run, prepare_helpers
from sapwood.runtime.models import open_agent

_LABELS = {"user": "you", "assistant": "model", "tool": "result"}
_SHOWN_OPENING = 200  # characters
_UNQUANTIZED = {"quantization": None, "double_quantization": False}
_ENDINGS = {"turn_cap": "harness.max_turns", "token_cap": "harness.max_turn_tokens"}


@dataclass(frozen=True)
class Chat:
    """One episode that began with the user's message. `str` gives every call and result."""

    task: str  # on which the environment was reset
    opening: str  # that task's own, which the user's message replaced
    messages: tuple[ShownMessage, ...]  # the user's, and then the model's replies and their results
    reply: str  # the model's last
    ending: Ending

    def __str__(self) -> str:
        opening = textwrap.shorten(self.opening, _SHOWN_OPENING, placeholder=" ...")
        lines = [printable(f"task    {self.task}, whose own opening is: {opening}")]
        for message in self.messages:
            text = printable(message.content).replace("\n", "\n" + " " * 8)
            lines.append(f"{_LABELS[message.role]:<8}{text}")
        if self.ending != "done":
            lines.append(f"It was stopped by {_ENDINGS.get(self.ending, self.ending.replace('_', ' '))}.")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))


def chat(
    run: str | Path, message: str, *, task: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Chat:
    """Play one episode of a run's model or checkpoint, with `message` in the place of the opening.

    The environment is reset on the first held-out task, or on the one whose id is `task`.
    """
    _check_message(message)
    with open_chat(run, task, overrides) as answer:
        return answer(message)


@contextlib.contextmanager
def open_chat(
    path: str | Path, task_id: str | None, overrides: Mapping[str, Any] | None
) -> Iterator[Callable[[str], Chat]]:
    """Load the model once, and yield a function that plays a new episode for each message."""
    recipe = _recipe_for(path_of_run(path), overrides or {})
    refuse_teams(recipe.env, "sapwood chat")
    with open_run(recipe) as run:
        for env in run.envs:
            if env.function and "env" not in env.function.reads:
                raise InputError(
                    f"{env.function.name} writes its own opening. Give it the parameter env.", "harness"
                )
        label, task = choose_task(run, task_id, recipe.eval.split)
        prepare_helpers(run)
        numbers = itertools.count()
        with open_agent(run, recipe.model) as agent:

            def answer(message: str) -> Chat:
                _check_message(message)
                seed = derive_seed(recipe.seed, "chat", next(numbers))
                replaced: list[str] = []
                wrap = _opening_with(message, replaced)
                request = RolloutRequest("chat", "chat", task, seed, label, wrap_env=wrap)
                (episode,) = agent.play([request], recipe.eval.temperature or 0.0)
                return _as_chat(message, "\n".join(replaced), episode)

            yield answer


def choose_task(run: RunContext, task_id: str | None, split: str) -> tuple[str, Task]:
    """Return the task with that id, or else the first of the split, with its environment's label."""
    named = {task.name_in(env.label): (env.label, task) for env in run.envs for task in env.tasks.tasks}
    if task_id is None:
        return min(named.values(), key=lambda pair: (pair[1].split != split, pair[1].split == "train"))
    if task_id not in named:
        raise InputError(
            f"There is no task {task_id}. {suggest(task_id, itertools.islice(named, 20))}", "tasks"
        )
    return named[task_id]


def _recipe_for(path: Path, overrides: Mapping[str, Any]) -> Recipe:
    """Return the run's recipe, with its trained model, on this machine alone."""
    folder = RunFolder(path)
    if folder.holds_run and folder.model.is_dir():
        weights = folder.model
    else:
        weights = checkpoint_at(path)
        folder = run_of_checkpoint(weights)
    if {"model", "model.name"} & overrides.keys():
        raise InputError("chat talks to the run's own model. Leave model.name out, and name another run.")
    recipe = load_recipe(folder.recipe, overrides)
    file = recipe.env.name.rpartition(":")[0] if recipe.env.name else ""
    if file.endswith(".py") and not Path(file).exists():
        raise InputError(f"The run's code was in {file}. Say where it is now, with --set env.name=FILE:NAME.")
    if not recipe.env.members:
        raise InputError(
            f"{folder.path} trained an agent of your own. Give that agent the model in {folder.model}."
        )
    if recipe.model.quantization and weights == folder.model:  # which is several times as large
        model = replace_keys(at_its_commit(recipe.model, folder.commits()), {"adapter": str(folder.adapter)})
    else:
        model = replace_keys(recipe.model.with_name(str(weights)), _UNQUANTIZED)
    return replace_keys(recipe, {"model": model, "cluster": ClusterSettings(), "sampler": SamplerSettings()})


def _check_message(message: str) -> None:
    if not isinstance(message, str) or not message.strip():
        raise InputError("The message is empty, or no text. Write what the agent should do.")


@dataclass
class _UsersOpening(EnvWrapper):
    message: str
    replaced: list[str]  # is given the texts of the task's own opening

    async def reset(self, seed: int) -> tuple[Message, ...]:
        opening = await super().reset(seed)
        self.replaced[:] = [message.text for message in opening if message.speaker != "system"]
        instructions = [message for message in opening if message.speaker == "system"]
        return (*instructions, Message.of("user", self.message, images_in(opening)))

    async def finish(self) -> Score:
        """The task's verifier knows nothing of the user's message, so it is not asked."""
        return Score(None)


def _opening_with(message: str, replaced: list[str]) -> Callable[[LayeredTask], LayeredTask]:
    def wrap(layered: LayeredTask) -> LayeredTask:
        @contextlib.asynccontextmanager
        async def opener(task: Task) -> AsyncIterator[EpisodeEnv]:
            async with layered.opener(task) as env:
                yield _UsersOpening(env, message, replaced)

        return replace(layered, opener=opener)

    return wrap


def _as_chat(message: str, opening: str, episode: Episode) -> Chat:
    if episode.failure:
        raise RunError(f"The episode failed: {episode.failure.summary}.", episode.failure.part)
    messages = [ShownMessage("user", message)]
    for turn, result in zip(episode.turns, episode.results, strict=True):
        messages.append(ShownMessage("assistant", turn.reply))
        if result:
            messages.append(ShownMessage("tool", result))
    reply = episode.actions[-1].reply if episode.actions else ""
    return Chat(episode.task.name_in(episode.env), opening, tuple(messages), reply, episode.ending)
