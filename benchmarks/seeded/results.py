"""Runs a case, and reads what it did from its run folder. It uses only what the manual documents."""

import hashlib
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from benchmarks.seeded.cases import RECIPE, Case
from sapwood.train import StepReport, train

TOKEN_FIELDS = ("kept", "added_ids", "reply_ids", "role", "seat", "status")
TIMED_METRICS = ("time/", "tokens/sampler")  # what the sampler finds in its cache depends on timing too
COMPARED_APART = ("turns", "advantages", "usage", "sampler_logprobs")  # the last by its gap to the learner
VARYING_STATE = ("files", "crc32", "dealt")  # checksums, and the tasks that an asynchronous run has begun
REWARD_DIGITS = 9  # `sum` rounds differently from Python 3.12 on
GAP_DIGITS = 3  # beyond them, the gap between sampler and learner is rounding


def run(case: Case) -> dict[str, Any]:
    def interrupt(report: StepReport) -> None:
        if report.step == case.stop_after:
            raise KeyboardInterrupt

    env = {"name": case.env} if isinstance(case.env, str) else case.env
    overrides = {"model.name": case.model, "env": env} | case.overrides
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        try:
            train(RECIPE, overrides=overrides, out=out, on_step=interrupt)
        except KeyboardInterrupt:
            if not case.stop_after:
                raise
            train(RECIPE, overrides=overrides, out=out, resume=True)
        return read(out, out / "start" if case.model == "tiny" else Path(case.model))


def read(folder: Path, start: Path) -> dict[str, Any]:
    """The results in the order in which they arose, so that the first difference is nearest to its cause."""
    results = {"start": _weights(start, start)}
    for path in sorted(folder.glob("episodes/before*.jsonl")):
        results[path.stem] = _episodes(path)
    for line in _lines(folder / "metrics.jsonl"):
        name = f"step-{line['step']:06d}"
        results[name] = _episodes(folder / "episodes" / f"{name}.jsonl") | {"metrics": _metrics(line)}
    results["checkpoint"] = _checkpoint(max(folder.glob("checkpoints/step-*")))
    for model in [folder / "model", *sorted(folder.glob("model/roles/*"))]:
        results[str(model.relative_to(folder))] = _weights(model, start)
    for path in sorted(folder.glob("episodes/after*.jsonl")):
        results[path.stem] = _episodes(path)
    return results


def summarise(results: dict[str, Any]) -> dict[str, Any]:
    """The part that is kept in the repository: short, and the same when a metric or a field is added."""
    summary = {}
    for name, part in results.items():
        if "metrics" in part:
            advantages = [value or 0.0 for episode in part["advantages"] for value in episode or ()]
            summary[name] = {
                "tokens": part["tokens"],
                "rewards": _digest([reward and round(reward, REWARD_DIGITS) for reward in part["rewards"]]),
                "advantage_norm": math.hypot(*advantages),
                "grad_norm": part["metrics"]["grad_norm"],
            }
        elif name.startswith("model"):
            summary[name] = {"moved": part["moved"]}
    return summary


def differences(expected: Any, actual: Any, tolerance: float = 0.0, place: str = "") -> Iterator[str]:
    """The tolerance is relative. With one, the digests of the weights are not compared."""
    if isinstance(expected, list) and isinstance(actual, list):
        yield from differences(dict(enumerate(expected)), dict(enumerate(actual)), tolerance, place)
    elif isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected | actual:
            if not (tolerance and key == "bits"):
                values = expected.get(key, "absent"), actual.get(key, "absent")
                yield from differences(*values, tolerance, f"{place} {key}")
    elif not _same(expected, actual, tolerance):
        yield f"{place.strip()}: was {expected!r:.80}, is {actual!r:.80}"


def _same(expected: Any, actual: Any, tolerance: float) -> bool:
    if isinstance(expected, float) and isinstance(actual, float):
        return math.isclose(expected, actual, rel_tol=tolerance, abs_tol=tolerance / 100)
    return expected == actual


def _metrics(line: dict[str, Any]) -> dict[str, Any]:
    metrics = {key: value for key, value in line.items() if not key.startswith(TIMED_METRICS)}
    for key in ("logprob_gap/mean", "logprob_gap/max"):
        if metrics.get(key):
            metrics[key] = round(metrics[key], GAP_DIGITS)
    return metrics


def _episodes(path: Path) -> dict[str, Any]:
    episodes = _lines(path)
    turns = [turn for episode in episodes for turn in episode["turns"]]
    return {
        "tasks": _digest([(episode["id"], episode["task"], episode["seed"]) for episode in episodes]),
        "tokens": _digest([[turn[field] for field in TOKEN_FIELDS] for turn in turns]),
        "rewards": [episode["reward"] for episode in episodes],
        "advantages": [episode.get("advantages") for episode in episodes],
        "usage": {key: sum(episode["usage"][key] for episode in episodes) for key in episodes[0]["usage"]},
        "other fields": _digest([_without(record, COMPARED_APART) for record in episodes + turns]),
    }


def _without(record: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys}


def _checkpoint(folder: Path) -> dict[str, Any]:
    """The names that it is stored under, and the state of the algorithm's pieces."""
    state = json.loads((folder / "state.json").read_text())
    tensors = {path.name: _digest(sorted(load_file(path))) for path in sorted(folder.glob("*.safetensors"))}
    return {"tensors": tensors, "state": _without(state, VARYING_STATE)}


def _weights(model: Path, start: Path) -> dict[str, Any]:
    weights = dict(sorted(load_file(model / "model.safetensors").items()))
    first = load_file(start / "model.safetensors")
    return {
        "norm": math.hypot(*(tensor.double().norm() for tensor in weights.values())),
        "moved": math.hypot(*((tensor - first[name]).double().norm() for name, tensor in weights.items())),
        "bits": _digest([tensor.numpy().tobytes().hex() for tensor in weights.values()]),
    }


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
