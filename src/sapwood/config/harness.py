"""`[harness]`, which holds the prompt, the limits and the optional parts. See docs/harness.md."""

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
MAX_PATTERN_CHARACTERS = 500
MAX_PATTERN_REPEATS = 10_000
# The keys that change the prompt, and so the warm start of `tiny`.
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
# The keys of the parts that intervene while an episode runs.
_INTERVENING_KEYS = (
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


def _check_pattern(pattern: str) -> str:
    # Compiling unrolls counted repeats, so a short pattern with nested ones can take very long.
    repeats = (max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern))
    if len(pattern) > MAX_PATTERN_CHARACTERS or math.prod(repeats) > MAX_PATTERN_REPEATS:
        raise ValueError(
            f"a pattern may have {MAX_PATTERN_CHARACTERS} characters and "
            f"{MAX_PATTERN_REPEATS} counted repeats; shorten it"
        )
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{pattern!r:.80} is no regular expression ({error}); fix it") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_check_pattern)]


class GuardSettings(Settings):
    """A test of what goes to or comes from the model, and what to do when it matches."""

    on: Literal["input", "output", "action"]
    pattern: Pattern | None = None
    function: str | None = None
    then: Literal["refuse", "redact", "stop"] = "refuse"
    message: str | None = None

    @model_validator(mode="after")
    def _check_pattern_or_function(self) -> Self:
        if (self.pattern is None) == (self.function is None):
            raise ValueError("a guard has either a pattern or a function; give one of them")
        if self.function is not None and not is_user_code(self.function):
            raise ValueError("a guard's function is named as in guards.py:is_rude")
        if self.then == "redact" and (self.function or self.on == "action"):
            raise ValueError("only a pattern on the input or the output can redact; set then=refuse")
        return self


ToolFormat = Literal[
    "auto", "line", "hermes", "xml", "llama", "harmony", "gemma4", "mistral", "mistral_list",
    "glm45", "glm47", "deepseek_v3", "deepseek_v31", "dsml", "olmo3", "lfm2",
]  # fmt: skip


class HarnessSettings(Settings):
    """Everything between the model and the environment."""

    instructions: str | None = Field(
        default=None, description="The system prompt. By default it is the environment's."
    )
    function: str | None = Field(
        default=None, description="Your own agent, as `file.py:name`, which replaces the built-in harness."
    )
    examples: bool = Field(
        default=True, description="Whether the environment's few-shot examples are shown as chat turns."
    )
    worked: tuple[tuple[str, ...], ...] = Field(
        default=(),
        description="Further few-shot examples, shown after the environment's. Each is a list: an "
        "observation, its reply, and so on. A call in the line or Hermes format is shown in the model's own "
        "format.",
    )
    tools: dict[str, str] = Field(
        default_factory=dict,
        description='New descriptions, by `tool` or `"tool.parameter"`. The line format shows only those of '
        "tools.",
    )
    notes: tuple[str, ...] = Field(
        default=(),
        description="Texts such as skill notes. Those that share most words with a task are shown before it.",
    )
    notes_shown: Count = Field(default=2, description="How many of the notes are shown.")
    rehearsals: Whole = Field(
        default=0, description="How many episodes the model imagines before each real one."
    )
    tool_format: ToolFormat = Field(default="auto", description="The format of tool calls.")
    allowed_actions: bool = Field(
        default=False,
        description="Whether sampling is constrained to the actions that the environment lists.",
    )
    max_turns: Count = Field(default=8, description="The most replies in an episode.")
    max_turn_tokens: Count = Field(
        default=256,
        description="The most tokens in a reply. A truncated reply ends the episode, and is never run as a "
        "call.",
    )
    max_context_tokens: Count | None = Field(
        default=None,
        description="The most tokens in a context. Each turn is limited to the room that is left. By "
        "default it is the model's limit, or what the KV cache holds.",
    )
    max_episode_tokens: Count | None = Field(
        default=None, description="The most tokens that replies and observations may add to the first prompt."
    )
    max_prompt_tokens: Count | None = Field(
        default=None, description="A longer prompt loses its beginning. It needs `max_turns=1`."
    )
    max_observation_tokens: Annotated[int, Field(ge=32)] = Field(
        default=1024,
        description="The most tokens in an observation. A longer one keeps both ends, with a marker between "
        "them.",
    )
    max_bad_actions: Count = Field(
        default=3, description="An episode ends after this many malformed or invalid actions in a row."
    )
    chat_template: bool = Field(
        default=True,
        description="If false, the model continues the task's text as it stands, with its special tokens.",
    )
    template_options: dict[str, JsonValue] = Field(
        default_factory=dict, description="Options for the chat template, such as `enable_thinking`."
    )
    earlier_reasoning: Literal["template", "keep", "drop"] = Field(
        default="template",
        description="Whether the reasoning of earlier turns stays in the context. `template` leaves it "
        "to the chat template, as in deployment.",
    )
    thinking_budget: Count | None = Field(
        default=None,
        description="After this many tokens of reasoning, its closing tag is inserted, and not trained.",
    )

    observation_format: str = Field(
        default=AS_IT_IS,
        description="A template for each observation. It may also hold `{task}`, the first line of the "
        "first observation; `{history}`, the actions so far; and `{actions}`, those that are allowed now. A "
        "line whose fields are empty is left out, as `{actions}` is in examples.",
    )
    observation_edits: tuple[tuple[Pattern, str], ...] = Field(
        default=(),
        description="Pairs of a regular expression and its replacement, which are applied to each "
        "observation.",
    )
    code: str | None = Field(
        default=None,
        description="Python code that defines `edit(text)`, which is applied after those pairs. It runs in "
        "the sandbox, once for each distinct text, and all episodes wait meanwhile.",
    )
    context: Literal["full", "window", "summary"] = Field(
        default="full",
        description="How much history the model sees. `window` keeps the first observation and the last "
        "turns. `summary` has the model summarise the older window whenever two have filled.",
    )
    window: Count = Field(default=4, description="The number of turns in a window.")
    retries: Whole = Field(
        default=0,
        description="Up to this many malformed or invalid actions in a row cost no turn. They leave the "
        "context once an action succeeds.",
    )
    repeats: Literal["allow", "not_in_place", "never"] = Field(
        default="allow",
        description="`never` refuses an action that has been taken before, and `not_in_place` one that was "
        "taken on the same observation. With `harness.allowed_actions` it is not offered, unless nothing "
        "else is left.",
    )
    plan_tokens: Whole = Field(
        default=0,
        description="The token budget of a plan, which the model writes first and then reads with its task.",
    )
    aside_tokens: Count = Field(
        default=64, description="The token budget of a summary, a reflection or a rating."
    )
    prompts: dict[AuxiliaryPurpose, str | tuple[str, ...]] = Field(
        default_factory=dict,
        description="Other instructions for a `plan`, `summary`, `reflection`, `rating` or `memory`. Each "
        "is a text, or a list of that text followed by pairs of request and reply.",
    )

    memory: Literal["window", "rewrite", "bank"] | None = Field(
        default=None,
        description="How a long input is remembered. `window` keeps as much of its end as a chunk and a "
        "memory have together.",
    )
    chunk_tokens: Count = Field(
        default=1024,
        description="The number of tokens that are read at a time. A chunk ends at the end of a line if it "
        "can.",
    )
    memory_tokens: Count = Field(
        default=256, description="The most tokens in a memory, or in an operation on the bank."
    )
    bank_size: Count = Field(
        default=60,
        description="The most entries in the bank. A full bank loses the entry that was written longest ago.",
    )
    bank_shown: Count = Field(
        default=4,
        description="How many entries are shown beside a new line or the question. They are those that "
        "share most words with it.",
    )

    search: Literal["best_of", "reflexion", "lats"] | None = Field(
        default=None, description="The search over several attempts within an episode."
    )
    attempts: Count = Field(default=4, description="The most attempts, or the most iterations of LATS.")
    branches: Count = Field(default=5, description="The number of actions that LATS samples at a node.")
    search_tokens: Count | None = Field(
        default=None,
        description="No attempt begins once the search has used this many tokens of prompts and replies.",
    )
    feedback: Literal["model", "verifier"] = Field(
        default="model",
        description="Who judges an attempt: the `model`, with a digit from 0 to 9, or the `verifier`. The "
        "search ends at a 9, or at full success.",
    )

    guards: tuple[GuardSettings, ...] = Field(
        default=(),
        description="The guards, which apply in order. Each has `on`, and a `pattern` or a `function` of "
        "the text (`file.py:name`). It may have `then` and `message`.",
    )
    approve: tuple[str, ...] = Field(
        default=(), description="The tools that run only if the approver returns `True`."
    )
    approver: str = Field(
        default=TERMINAL,
        description="`terminal`, or a plain or `async` function of the call and the task. It is asked about "
        "one call at a time, within `rollout.episode_timeout`.",
    )

    @model_validator(mode="after")
    def _check_token_budgets(self) -> Self:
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
    def _check_functions(self) -> Self:
        if self.function is not None and not is_user_code(self.function):
            raise ValueError("harness.function names an async function, as in agent.py:play")
        if self.function and self.built_in_only:
            raise ValueError(
                f"harness.{self.built_in_only} is for the built-in harness; leave it out, or harness.function"
            )
        if self.approver != TERMINAL and not is_user_code(self.approver):
            raise ValueError(f"harness.approver is {TERMINAL}, or a function, as in desk.py:approve")
        return self

    @model_validator(mode="after")
    def _check_texts(self) -> Self:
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
                raise ValueError(f"harness.observation_edits: {replacement!r:.80}: {error}; fix it") from None
        fields = FIELD.findall(self.observation_format)
        unknown = [field for field in fields if field not in FIELDS]
        if unknown:
            fix = suggest(unknown[0], FIELDS).rstrip(".")
            raise ValueError(f"harness.observation_format has no field {unknown[0]}. {fix}")
        if "observation" not in fields:
            raise ValueError(f"harness.observation_format would hide what happens; put {AS_IT_IS} in it")
        return self

    @property
    def built_in_only(self) -> str | None:
        """The first key that is set, and that an agent with a history of its own would ignore."""
        for key in (*_INTERVENING_KEYS, "thinking_budget", "earlier_reasoning"):
            if getattr(self, key) != type(self).model_fields[key].default:
                return key
        return None

    @model_validator(mode="after")
    def _check_prompt_limit(self) -> Self:
        if self.max_prompt_tokens and self.max_turns > 1:
            raise ValueError("harness.max_prompt_tokens is for a single reply; set harness.max_turns=1")
        return self

    @property
    def lists_actions(self) -> bool:
        return "{actions}" in self.observation_format

    def left_alone(self) -> Self:
        """A copy in which no part intervenes in an episode."""
        return self.model_copy(
            update={key: type(self).model_fields[key].default for key in _INTERVENING_KEYS}
        )
