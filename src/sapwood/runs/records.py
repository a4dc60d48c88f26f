"""What a run folder stores, as typed records. docs/run-folder.md describes the format."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sapwood.core.episode import Credited, Episode
from sapwood.core.redaction import may_hold_secret, redact_error, redact_values
from sapwood.runs.evaluations import Evaluation

FORMAT = 2  # of run.json, and with it of the folder
POOL_FORMAT = 1
GRADER_FORMAT = 1


@dataclass(frozen=True)
class PartDigests:
    """A hash of each part of a run, to tell what two runs have in common."""

    tasks: str
    state: str
    verifier: str
    harness: str
    algorithm: str
    configuration: str
    model: str


@dataclass(frozen=True)
class RunAttempt:
    """One start or resume of a run."""

    started: str
    from_step: int
    parts: PartDigests
    hardware: str  # the device, the number type and any other processes, with ", " between them
    layout: str
    versions: dict[str, str]
    served: bool = False  # whether an outside agent played
    commits: dict[str, str] = field(default_factory=dict)  # of its models from the Hub, by name@revision

    @property
    def device(self) -> str:
        return self.hardware.split(", ")[0]

    @property
    def dtype(self) -> str:
        return self.hardware.split(", ")[1]


@dataclass(frozen=True)
class Manifest:
    """run.json: the folder's format, and every start and resume of its run."""

    format: int
    attempts: tuple[RunAttempt, ...]

    @property
    def is_current(self) -> bool:
        """Whether its hashes were made as they are now."""
        return self.format == FORMAT


@dataclass(frozen=True)
class Pool:
    """pool.json: the training tasks that `[pool]` kept, and the others by the filter that dropped them."""

    format: int
    kept: tuple[str, ...]
    dropped: dict[str, tuple[str, ...]]
    variety: float  # of the kept: how many equally common kinds of task they amount to


@dataclass(frozen=True)
class GraderRecord:
    """grader.json: a hash of all that scored the stored evaluations."""

    format: int
    digest: str


@dataclass(frozen=True)
class Summary:
    """The result of a training run, with its held-out evaluations from before and after.

    It is written last, so a folder that has one holds a finished run.
    """

    steps: int
    seconds: float
    before: Evaluation
    after: Evaluation
    model: str
    out: str
    ood_before: Evaluation | None = None
    ood_after: Evaluation | None = None
    model_step: int | None = None  # after which the model is, if validation tasks chose it
    adapter: str | None = None

    @property
    def step_of_model(self) -> int:
        return self.model_step or self.steps

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """What a notebook shows of it."""
        results = f"Before: {self.before.headline}\nAfter:  {self.after.headline}"
        printer.text(f"{results}\nThe model of step {self.step_of_model} is in {self.model}")


_EPISODE = TypeAdapter(Episode)


def to_json(record: Any) -> str:
    """Return a record as indented JSON, without any known secret."""
    text = TypeAdapter(type(record)).dump_json(record, indent=2).decode()
    if may_hold_secret(text):
        text = json.dumps(redact_values(json.loads(text)), indent=2, ensure_ascii=False)
    return text + "\n"


def episode_lines(episodes: Iterable[Episode], credited: Iterable[Credited] = ()) -> Iterator[str]:
    """Yield a JSON line for each episode, with its reward and advantages, and without secrets."""
    advantages = {entry.episode.id: _turn_advantages(entry) for entry in credited}
    for episode in episodes:
        fields = _EPISODE.dump_python(episode, warnings=False)
        fields["reward"] = episode.reward
        fields["advantages"] = _advantages_of(episode, advantages)
        _redact_failures(fields)
        line = _as_line(fields)
        if may_hold_secret(line):
            line = _as_line(_episode_without_secrets(json.loads(line)))
        yield line


def read_episodes(path: Path) -> list[Episode]:
    with path.open(encoding="utf-8") as lines:
        return [_EPISODE.validate_python(json.loads(line)) for line in lines]


def _as_line(fields: Mapping[str, Any]) -> str:
    # Through `json` and not pydantic, as it escapes the stray surrogates that real tool output can hold.
    return json.dumps(fields, separators=(",", ":"), default=_as_json_value) + "\n"


def _redact_failures(fields: dict[str, Any]) -> None:
    for failure in filter(None, [fields["failure"], *fields["retried"]]):
        for name in ("summary", "traceback"):
            failure[name] = redact_error(failure[name])


def _episode_without_secrets(fields: dict[str, Any]) -> dict[str, Any]:
    hidden = redact_values(fields)
    # If the model saw or wrote a secret, its token ids spell it. Only their number is kept then.
    if hidden["turns"] != fields["turns"]:
        for turn in hidden["turns"]:
            turn["added_ids"] = [0] * len(turn["added_ids"])
            turn["reply_ids"] = [0] * len(turn["reply_ids"])
            turn["allowed_ids"] = []
    return hidden


def _advantages_of(episode: Episode, advantages: Mapping[str, list[float]]) -> Sequence[float | None] | None:
    """Return the advantage of each turn, or None if the episode was not credited."""
    if episode.id in advantages:
        return advantages[episode.id]
    # A team's episode was credited player by player. A frozen role's turns have no advantage.
    players = {turn.player for turn in episode.turns}
    remaining = {player: iter(advantages.get(f"{episode.id}/{player}", ())) for player in players}
    joined = [next(remaining[turn.player], None) for turn in episode.turns]
    return joined if any(advantage is not None for advantage in joined) else None


def _turn_advantages(entry: Credited) -> list[float]:
    """Return the mean advantage of each turn's sampled tokens, to six digits."""
    remaining = iter(entry.token_advantages)
    means = []
    for turn in entry.episode.turns:
        count = turn.sampled_tokens
        mean = sum(itertools.islice(remaining, count)) / max(count, 1)
        means.append(float(f"{mean:.6g}"))
    return means


def _as_json_value(value: Any) -> Any:
    """Convert an array, or anything else in a task's data that `json` does not know."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
