"""A task as TRL's `GRPOTrainer` poses it: rows with a `prompt`, reward functions, and perhaps tools."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sapwood.chat.reasoning import style_of_reply
from sapwood.config.objects import tasks as stored_tasks
from sapwood.core import main_thread
from sapwood.core.env import Action, Env, Opening, Step, Tool, ToolCall
from sapwood.core.errors import InputError, first_line, suggest
from sapwood.core.image import Image
from sapwood.core.lasting_loop import on_lasting_loop
from sapwood.core.task import Task
from sapwood.core.user_code import LIVE_OBJECTS, import_named
from sapwood.envs.files.documents import read_json
from sapwood.envs.rewards import Reply, Rewards
from sapwood.envs.rewards.functions import CallResult
from sapwood.envs.rewards.signatures import RewardCall
from sapwood.envs.tools import tool_from_schema

_ROLES = ("system", "user", "assistant", "tool")


class TrlTask(Env):
    """What `sapwood.trl` trains on. Every row is for training, and reward functions get it as it is."""

    accepts_text = True
    _follows_trl = True

    def __init__(
        self,
        train_dataset: str,
        reward_funcs: Rewards,
        tools: str | None = None,
        max_tool_calling_iterations: int | None = None,
    ) -> None:
        self._file = Path(train_dataset)
        self._given_rows = LIVE_OBJECTS.get(train_dataset)
        self._rewards = reward_funcs
        functions = import_named(tools) if tools else []
        self._functions = {function.__name__: function for function in functions}
        self.tools = list(map(declare_tool, functions))
        self._iterations_left = max_tool_calling_iterations
        self._messages: list[dict[str, Any]] = []
        self._last = Action("")

    def tasks(self) -> list[Task]:
        rows = [record.values for record in read_json(self._file)]
        check_rows(rows, self._rewards, "train_dataset")
        return [Task(str(index), row) for index, row in enumerate(rows)]

    def reset(self, task: Task, seed: int) -> Opening:
        prompt = task.data["prompt"]
        if isinstance(prompt, str):
            return prompt
        messages = [{"role": entry["role"], "content": _text_of(entry["content"])} for entry in prompt]
        images = [Image.of(image) for image in task.data.get("images") or [task.data.get("image")] if image]
        first_of_the_user = next((message for message in messages if message["role"] == "user"), None)
        if images and first_of_the_user:
            first_of_the_user["content"] = [*images, first_of_the_user["content"]]
        return messages

    async def step(self, action: Action) -> Step:
        self._last = action
        self._messages.append(_as_message(action, has_tools=bool(self.tools)))
        if not action.calls or self._iterations_left == 0:
            return Step(done=True)
        if self._iterations_left:
            self._iterations_left -= 1

        texts = []
        has_failed = False
        for call in action.calls:
            try:
                result = await self._run(call)
            except Exception as error:  # the model reads it, whatever it is
                result = {"error": str(error)}
                has_failed = True
            content = result if isinstance(result, list) else str(result)
            self._messages.append({"role": "tool", "name": call.name, "content": content})
            texts.append(str(result))
        return Step(texts, status="tool_error" if has_failed else "ok")

    def verify(self, task: Task) -> Reply:  # type: ignore[override]
        is_chat = isinstance(task.data["prompt"], list)
        if self._given_rows and task.split == "train":
            task = replace(task, data=self._given_rows[int(task.id)])
        return Reply(task, self._last, completion=self._messages if is_chat else self._last.with_reasoning)

    def call_reward(self, call: RewardCall) -> Any | CallResult:
        result = self._rewards.functions[call.function](call)
        return on_lasting_loop(result) if inspect.isawaitable(result) else result

    async def _run(self, call: ToolCall) -> Any:
        if call.name not in self._functions:
            raise ValueError(f"Tool {call.name} not found.")
        result = await main_thread.call(functools.partial(self._functions[call.name], **call.arguments))
        return await on_lasting_loop(result) if inspect.isawaitable(result) else result


def name_of_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    """Write them to a file. In this process reward functions get the rows themselves, with their types."""
    name = stored_tasks.name_of(rows, "train_dataset")
    LIVE_OBJECTS[name] = rows
    return name


@functools.lru_cache(maxsize=256)
def declare_tool(function: Callable[..., Any]) -> Tool:
    from transformers.utils import get_json_schema  # slow to import

    try:
        schema = get_json_schema(function)["function"]
    except Exception as error:  # it has an error of its own for each thing that is missing
        name = getattr(function, "__name__", function)
        raise InputError(f"The tool {name} has no schema: {first_line(error)}. Add that.") from None
    tool = tool_from_schema(schema["name"], schema["description"], schema["parameters"])
    return replace(tool, _returns=schema.get("return"))


def check_rows(rows: Sequence[Mapping[str, Any]], rewards: Rewards, name: str) -> None:
    """Refuse rows without a prompt, or without a column that a reward function needs."""
    if not rows:
        raise InputError(f"{name} has no rows. Add some.", "tasks")
    columns = {column for row in rows for column in row}
    for function in rewards.functions.values():
        for column in function.signature.columns():
            if column not in columns:
                fix = suggest(column, columns)
                raise InputError(
                    f"{function.name} takes {column}, which is no column of {name}. {fix}",
                    "verifier",
                )
    for index, row in enumerate(rows):
        prompt = row.get("prompt")
        is_chat = isinstance(prompt, list) and all(map(_is_message, prompt))
        if not prompt or not (is_chat or isinstance(prompt, str)):
            raise InputError(
                f"Row {index} of {name} has the prompt {prompt!r:.60}. Give it a column prompt, with a text "
                "or with messages that have a role and a content, and no tool_calls.",
                "tasks",
            )
        if type(prompt) is not type(rows[0]["prompt"]):
            raise InputError(f"{name} has both texts and chats as prompts. Use one kind.", "tasks")


def _is_message(entry: Any) -> bool:
    if not isinstance(entry, Mapping) or entry.get("tool_calls"):
        return False
    return entry.get("role") in _ROLES and isinstance(entry.get("content"), str | list)


def _text_of(content: str | Sequence[Mapping[str, Any]]) -> Any:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _as_message(action: Action, *, has_tools: bool) -> dict[str, Any]:
    """Return a reply as TRL's reward functions get it. Only with tools is it taken apart."""
    if not has_tools:
        return {"role": "assistant", "content": action.with_reasoning}
    message: dict[str, Any] = {"role": "assistant", "content": action.text}
    reasoning, _ = style_of_reply(action.with_reasoning).split(action.with_reasoning)
    if reasoning:
        message["reasoning_content"] = reasoning
    if action.calls:
        before_calls, tag, _ = action.text.partition("<tool_call>")
        message["content"] = before_calls.strip() if tag else ""
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": dict(call.arguments)}}
            for call in action.calls
        ]
    return message
