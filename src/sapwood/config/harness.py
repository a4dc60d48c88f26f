"""`[harness]`. docs/recipes.md explains its limits and formats, and docs/harness.md its parts."""

import math
import re
from typing import Annotated, Literal, Self

import regex
from pydantic import AfterValidator, Field, JsonValue, model_validator

from sapwood.config.base import Count, Settings, Whole, is_user_code
from sapwood.core.episode import AuxiliaryPurpose
from sapwood.core.errors import suggest

TERMINAL = "terminal"
AS_IT_IS = "{observation}"
FIELD = re.compile(r"\{(\w+)\}")
FIELDS = ("observation", "task", "history", "actions")
MAX_PATTERN, MAX_REPEAT = 500, 10_000
# The keys that `tiny` is warm-started for.
SHAPING_THE_PROMPT = {
    "instructions",
    "examples",
    "worked",
    "tools",
    "tool_format",
    "allowed_actions",
    "observation_format",
    "observation_edits",
}
# Those of the parts that step in while an episode is played.
STEPPING_IN = (
    "rehearsals",
    "allowed_actions",
    "observation_format",
    "context",
    "retries",
    "repeats",
    "plan_tokens",
    "memory",
    "search",
    "guards",
    "approve",
)


def _compilable(pattern: str) -> str:
    repeats = (max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern))
    if len(pattern) > MAX_PATTERN or math.prod(repeats) > MAX_REPEAT:  # compiling unrolls them
        raise ValueError(
            f"a pattern may have {MAX_PATTERN} characters and {MAX_REPEAT} counted repeats; shorten it"
        )
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{pattern!r:.80} is no regular expression ({error}); mend it") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compilable)]


class GuardSettings(Settings):
    on: Literal["input", "output", "action"]
    pattern: Pattern | None = None
    function: str | None = None
    then: Literal["refuse", "redact", "stop"] = "refuse"
    message: str | None = None

    @model_validator(mode="after")
    def _have_one_test(self) -> Self:
        if (self.pattern is None) == (self.function is None):
            raise ValueError("a guard has either a pattern or a function; give one of them")
        if self.function is not None and not is_user_code(self.function):
            raise ValueError("a guard's function is named as in guards.py:is_rude")
        if self.then == "redact" and (self.function or self.on == "action"):
            raise ValueError("only a pattern on the input or the output can redact; set then=refuse")
        return self


class HarnessSettings(Settings):
    instructions: str | None = None
    function: str | None = None
    examples: bool = True
    worked: tuple[tuple[str, ...], ...] = ()
    tools: dict[str, str] = Field(default_factory=dict)
    notes: tuple[str, ...] = ()
    notes_shown: Count = 2
    rehearsals: Whole = 0
    tool_format: Literal["auto", "line", "hermes", "xml", "llama"] = "auto"
    allowed_actions: bool = False
    max_turns: Count = 8
    max_turn_tokens: Count = 256
    max_context_tokens: Count | None = None
    max_observation_tokens: Annotated[int, Field(ge=32)] = 1024
    max_bad_actions: Count = 3
    template_options: dict[str, JsonValue] = Field(default_factory=dict)
    earlier_reasoning: Literal["template", "keep", "drop"] = "template"
    thinking_budget: Count | None = None

    observation_format: str = AS_IT_IS
    observation_edits: tuple[tuple[Pattern, str], ...] = ()
    code: str | None = None
    context: Literal["full", "window", "summary"] = "full"
    window: Count = 4
    retries: Whole = 0
    repeats: Literal["allow", "not_in_place", "never"] = "allow"
    plan_tokens: Whole = 0
    aside_tokens: Count = 64
    prompts: dict[AuxiliaryPurpose, str | tuple[str, ...]] = Field(default_factory=dict)

    memory: Literal["window", "rewrite", "bank"] | None = None
    chunk_tokens: Count = 1024
    memory_tokens: Count = 256
    bank_size: Count = 60
    bank_shown: Count = 4

    search: Literal["best_of", "reflexion", "lats"] | None = None
    attempts: Count = 4
    branches: Count = 5
    search_tokens: Count | None = None
    feedback: Literal["model", "verifier"] = "model"

    guards: tuple[GuardSettings, ...] = ()
    approve: tuple[str, ...] = ()
    approver: str = TERMINAL

    @model_validator(mode="after")
    def _leave_room_to_answer(self) -> Self:
        if self.thinking_budget is not None and self.thinking_budget >= self.max_turn_tokens:
            raise ValueError(
                "harness.thinking_budget leaves no room for an answer; set it below harness.max_turn_tokens"
            )
        if self.memory and self.chunk_tokens + self.memory_tokens >= (self.max_context_tokens or math.inf):
            raise ValueError(
                "a chunk and the memory fill harness.max_context_tokens; "
                "lower harness.chunk_tokens or harness.memory_tokens"
            )
        return self

    @model_validator(mode="after")
    def _name_functions_as_such(self) -> Self:
        if self.function is not None and not is_user_code(self.function):
            raise ValueError("harness.function names an async function, as in agent.py:play")
        if self.function and (key := self.built_in_only):
            raise ValueError(f"harness.{key} is for the built-in harness; leave it out, or harness.function")
        if self.approver != TERMINAL and not is_user_code(self.approver):
            raise ValueError(f"harness.approver is {TERMINAL}, or a function, as in desk.py:approve")
        return self

    @model_validator(mode="after")
    def _have_whole_texts(self) -> Self:
        if any(not texts or len(texts) % 2 for texts in self.worked):
            raise ValueError(
                "each of harness.worked is a list of an observation, its reply, and so on in pairs"
            )
        if any(not isinstance(texts, str) and not len(texts) % 2 for texts in self.prompts.values()):
            raise ValueError(
                "each of harness.prompts is a text, or a list of it and pairs of request and reply"
            )
        for pattern, replacement in self.observation_edits:
            try:  # an empty alternative always matches, and so the replacement is read
                regex.sub(f"(?:{pattern})|", replacement, "")
            except (regex.error, IndexError) as error:
                raise ValueError(
                    f"harness.observation_edits: {replacement!r:.80}: {error}; mend it"
                ) from None
        fields = FIELD.findall(self.observation_format)
        if unknown := [field for field in fields if field not in FIELDS]:
            mend = suggest(unknown[0], FIELDS).rstrip(".")
            raise ValueError(f"harness.observation_format has no field {unknown[0]}. {mend}")
        if "observation" not in fields:
            raise ValueError(f"harness.observation_format would hide what happens; put {AS_IT_IS} in it")
        return self

    @property
    def built_in_only(self) -> str | None:
        """The first key that is set, and that an agent with a history of its own would ignore."""
        keys = (*STEPPING_IN, "thinking_budget", "earlier_reasoning")
        return next((key for key in keys if getattr(self, key) != type(self).model_fields[key].default), None)

    @property
    def lists_actions(self) -> bool:
        return "{actions}" in self.observation_format

    def left_alone(self) -> Self:
        """With no part that steps in."""
        return self.model_copy(update={key: type(self).model_fields[key].default for key in STEPPING_IN})
