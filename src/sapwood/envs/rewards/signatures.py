"""The calling conventions of Sapwood, TRL, verl and EasyR1, and which of them a function follows."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sapwood.core.user_code import named_parameters, takes_any_keyword
from sapwood.envs.files.rows import plain_name
from sapwood.envs.rewards.inputs import Presentation, Reply, TrainerState, ground_truth_of, row_of

Arguments = dict[str, Any]

_REPLY = ("reply", "completion", "response")


@dataclass(frozen=True)
class Call:
    """One call of one function, which may be made in another process."""

    function: str
    replies: Sequence[Reply]
    presentation: Presentation
    state: TrainerState
    mapped: Collection[str]  # the keys of `env.columns`
    is_trial: bool = False  # of calibration

    def rows(self) -> list[dict[str, Any]]:
        return [row_of(reply.task, self.mapped) for reply in self.replies]


@dataclass
class Logged:
    """What a function passed to TRL's `log_extra` and `log_metric` during one call."""

    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.columns.setdefault(column, []).extend(values)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))


@dataclass(frozen=True)
class Signature(ABC):
    parameters: Mapping[str, inspect.Parameter]
    takes_any_keyword: bool

    takes_batch: ClassVar[bool] = False
    supplied: ClassVar[Collection[str]] = ()  # the parameters that are no columns of the task file

    @abstractmethod
    def offer(self, call: Call, logged: Logged) -> Arguments:
        """All that the framework would pass."""

    def arguments(self, call: Call, logged: Logged) -> Arguments:
        offered = self.offer(call, logged)
        if self.takes_any_keyword:
            return offered
        return {name: value for name, value in offered.items() if name in self.parameters}

    def columns(self) -> list[str]:
        """Those that the function cannot be called without."""
        required = [name for name, one in self.parameters.items() if one.default is one.empty]
        return [name for name in required if name not in self.supplied]

    def reads(self, column: str) -> bool:
        """Whether it names the column as a parameter."""
        return plain_name(column) in map(plain_name, self.parameters)

    def _spelt_as_parameters(self, row: Mapping[str, Any], mapped: Collection[str]) -> Arguments:
        """The row, with each column that a parameter asks for under that parameter's name."""
        spelt = dict(row)
        for name in self.parameters:
            if name == "ground_truth" and name not in row:
                spelt[name] = ground_truth_of(row, mapped)
            elif name not in row and plain_name(name) in row:
                spelt[name] = row[plain_name(name)]
        return dict.fromkeys(self.columns()) | spelt


class Sapwood(Signature):
    """`reward(reply, ...)`"""

    supplied = (*_REPLY, "task")

    def offer(self, call: Call, logged: Logged) -> Arguments:
        (reply,) = call.replies
        (row,) = call.rows()
        offered = self._spelt_as_parameters(row, call.mapped)
        offered |= {name: reply.action.text for name in _REPLY if name in self.parameters}
        return offered | {"task": reply.task}


class Trl(Signature):
    """`reward(prompts, completions, **kwargs)`, with a list for each column."""

    takes_batch = True
    supplied = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

    def offer(self, call: Call, logged: Logged) -> Arguments:
        rows = [self._spelt_as_parameters(row, call.mapped) for row in call.rows()]
        names = dict.fromkeys(name for row in rows for name in row)
        if "prompt" not in self.parameters:
            names.pop("prompt", None)  # TRL passes it as `prompts` alone
        columns = {name: [row.get(name) for row in rows] for name in names}
        return columns | {
            "prompts": [call.presentation.prompt(reply.task) for reply in call.replies],
            "completions": [call.presentation.completion(reply) for reply in call.replies],
            "completion_ids": [reply.token_ids for reply in call.replies],
            "trainer_state": call.state,
            "log_extra": logged.log_extra,
            "log_metric": logged.log_metric,
        }


class Verl(Signature):
    """`compute_score(data_source, solution_str, ground_truth, extra_info)`"""

    usual: ClassVar[Sequence[str]] = ("data_source", "solution_str", "ground_truth", "extra_info")

    @property
    def names(self) -> Sequence[str]:
        """The graders that verl calls by position have their own names for the reply."""
        source, solution, truth, extra = self.usual
        if solution not in self.parameters and truth in self.parameters:
            solution = next(name for name in self.parameters if name != source)
        return source, solution, truth, extra

    def columns(self) -> list[str]:
        source, solution, truth, extra = self.names
        asked = [name for name in super().columns() if name not in (source, solution, extra, "task")]
        return ["ground_truth" if name == truth else name for name in asked]

    def reads(self, column: str) -> bool:
        usual = dict(zip(Verl.usual, self.names, strict=True))
        parameter = usual.get("ground_truth" if column == "reward_model" else column)
        return parameter in self.parameters or plain_name(column) in map(plain_name, self.columns())

    def offer(self, call: Call, logged: Logged) -> Arguments:
        (reply,) = call.replies
        (row,) = call.rows()
        return self._of_one(reply, row, call)

    def _of_one(self, reply: Reply, row: Mapping[str, Any], call: Call) -> Arguments:
        source, solution, truth, extra = self.names
        # A parameter with a default, such as `score` or `method`, is a setting even if a column has its name.
        spelt = self._spelt_as_parameters(row, call.mapped)
        offered = {name: spelt[name] for name in self.columns() if name != "ground_truth"}
        if "task" in self.parameters:
            offered["task"] = reply.task
        return offered | {
            source: row.get("data_source") or "",
            solution: call.presentation.solution(reply),
            truth: ground_truth_of(row, call.mapped),
            extra: row.get("extra_info") or {},
        }


class VerlBatch(Verl):
    """`compute_score(data_sources, solution_strs, ground_truths, extra_infos)`"""

    takes_batch = True
    usual = ("data_sources", "solution_strs", "ground_truths", "extra_infos")

    def offer(self, call: Call, logged: Logged) -> Arguments:
        each = [self._of_one(reply, row, call) for reply, row in zip(call.replies, call.rows(), strict=True)]
        return {name: [one[name] for one in each] for name in each[0]}


class EasyR1(Signature):
    """`compute_score(reward_input)`, with a dict."""

    supplied = ("reward_input", "reward_inputs")

    def columns(self) -> list[str]:
        return ["ground_truth"]

    def reads(self, column: str) -> bool:
        return column in ("answer", "ground_truth")

    def offer(self, call: Call, logged: Logged) -> Arguments:
        inputs = [
            {
                "response": reply.action.with_reasoning,
                "response_length": len(reply.token_ids),
                "ground_truth": ground_truth_of(row, call.mapped),
            }
            for reply, row in zip(call.replies, call.rows(), strict=True)
        ]
        name = next(iter(self.parameters))
        return {name: inputs if self.takes_batch else inputs[0]}


class EasyR1Batch(EasyR1):
    """`compute_score(reward_inputs)`, with a list of dicts."""

    takes_batch = True


# The first parameter of these that a function has tells its convention.
_TELLING: Mapping[str, type[Signature]] = {
    "completions": Trl,
    "completion_ids": Trl,
    "solution_str": Verl,
    "solution_strs": VerlBatch,
    "reward_inputs": EasyR1Batch,
    "reward_input": EasyR1,
    "reply": Sapwood,
}
_AFTER_THE_REPLY: Mapping[str, type[Signature]] = {"ground_truth": Verl, "ground_truths": VerlBatch}


def signature_of(function: Callable[..., Any]) -> Signature | None:
    """None if its parameters fit no convention."""
    parameters = named_parameters(function)
    kind = _convention(list(parameters))
    return kind(parameters, takes_any_keyword(function)) if kind else None


def _convention(names: Sequence[str]) -> type[Signature] | None:
    for name, kind in _TELLING.items():
        if name in names:
            return kind
    after_the_source = [name for name in names if name not in ("data_source", "data_sources")]
    has_reply_later = any(name in _REPLY for name in after_the_source[1:])
    if not has_reply_later and len(after_the_source) > 1 and after_the_source[1] in _AFTER_THE_REPLY:
        return _AFTER_THE_REPLY[after_the_source[1]]
    return Sapwood if any(name in names for name in _REPLY) else None
