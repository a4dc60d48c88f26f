"""python -m benchmarks.step_time.gpu: gradients, the sampler, and whole steps against TRL, on one GPU.

It needs no download, as the models have random weights. It ends within `--minutes`, and names the
measurements that it had no time for. It fails if the tree's gradient is wrong.
"""

import argparse
import functools
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.random_models import SHAPES, save_random_model
from benchmarks.sampler.decoding import random_prompts, sample_all
from benchmarks.sampler.planning import long_contexts
from benchmarks.step_time.compare import log
from benchmarks.step_time.envs import sample_texts
from benchmarks.step_time.isolated import end_within, import_once, run_isolated
from benchmarks.step_time.sapwood_arm import run_sapwood
from benchmarks.step_time.trl_arm import TrlSettings, run_trl
from benchmarks.step_time.workloads import Workload, audit
from sapwood.config.models import ModelSettings
from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Episode, Row
from sapwood.learn.batches import WeightedRow
from sapwood.learn.learner import Learner
from sapwood.model.hardware import BYTES_PER_GB, choose_hardware
from sapwood.model.policy import load_policy
from sapwood.model.sampler import LocalSampler

# A random model solves nothing, so these have the shapes of the CPU's workloads, and random rewards.
WORKLOADS = {
    "shared": audit(tools=8, turns=3, rows=1, reply_tokens=8, tasks=8, group_size=8),
    "long": audit(tools=1, turns=16, rows=1, reply_tokens=8, tasks=4, group_size=8),
    "unshared": audit(tools=0, turns=1, rows=1, reply_tokens=128, tasks=8, group_size=8),
}
LORA_RANKS = {"Qwen3-4B": 16}  # all its weights, with AdamW's state, would fill 80 GB
TRL_BYTES_IN_WIDTHS = 100  # about what TRL's update holds for each token in each layer
NEW_TOKENS = 128
CACHE_SHARE = 0.9  # of the free memory. The default cache would take the long sequences in several waves.
MAX_GRADIENT_ERROR = 1e-4  # of the tree, beyond twice that of flat rows
EXIT_SECONDS = 10


@dataclass(frozen=True)
class Model:
    shape: str
    folder: str
    device: str
    lora_rank: int
    trl_uses_vllm: bool

    def settings(self, **more: Any) -> ModelSettings:
        return ModelSettings(name=self.folder, device=self.device, lora_rank=self.lora_rank, **more)


def gradient_error(model: Model) -> dict[str, float]:
    """Measure how far the gradients of the tree and of flat rows lie from that of flat rows in float32."""
    trunk, *branches = random_prompts(9, 300)
    rows = [Row(trunk + branch, list(range(300, 600)), [0.0] * 300) for branch in branches]
    weighted = [WeightedRow(row, [index - 3.5] * 300, 1e-3) for index, row in enumerate(rows)]

    def gradient(**settings: Any) -> torch.Tensor:
        policy = load_policy(model.settings(**settings))
        Learner(policy, LearnerSettings(micro_batch_tokens=1500)).backward(weighted)
        return torch.cat([weight.grad.flatten() for weight in policy.trained.values()])

    exact = gradient(layout="flat", dtype="float32")
    errors = {}
    for name, layout in {"tree": "auto", "flat_rows": "flat"}.items():
        gc.collect()  # the last model
        errors[name] = ((gradient(layout=layout) - exact).norm() / exact.norm()).item()
    return errors


def sampler_rates(model: Model) -> dict[str, float]:
    """Return the tokens decoded in a second, without the time of reading the prompts."""
    policy = load_policy(model.settings())
    batches = {"128 x 16": random_prompts(128, 16)}
    cache_gb = None
    if model.device == "cuda":
        batches["128 x 4000"] = long_contexts()
        free_bytes, _ = torch.cuda.mem_get_info()
        cache_gb = CACHE_SHARE * free_bytes / BYTES_PER_GB
    sampler = LocalSampler(policy, cache_gb)

    def seconds(prompts: Any, tokens: int) -> float:
        started = time.perf_counter()
        sample_all(sampler, prompts, tokens, 1.0)
        return time.perf_counter() - started

    seconds(batches["128 x 16"], 4)  # which captures the graphs
    rates = {
        name: len(prompts) * NEW_TOKENS / (seconds(prompts, NEW_TOKENS + 1) - seconds(prompts, 1))
        for name, prompts in batches.items()
    }
    return rates | {"cache_tokens": sampler.capacity}


def against_trl(model: Model, workload: Workload) -> dict[str, Any] | None:
    recipe = workload.recipe(
        model.folder, 1, {"model.device": model.device, "model.lora_rank": model.lora_rank}
    )
    ours = run_isolated(run_sapwood, recipe, workload.steps)
    if not ours:
        return None
    dtype = "bfloat16" if model.device == "cuda" else "float32"
    for micro_batch in _trl_micro_batches(model, ours.first_episodes):
        settings = TrlSettings(micro_batch, dtype, model.trl_uses_vllm)
        if theirs := run_isolated(run_trl, recipe, settings, ours.first_episodes, workload.steps):
            break
    else:
        return None
    seconds = ours.total("time/step") / workload.steps
    return {
        "speedup": fmean(theirs.step_seconds) / seconds,
        "limit_share": ours.limit_share,
        "step_seconds": {"sapwood": seconds, "trl": fmean(theirs.step_seconds)},
        "peak_gb": {"sapwood": ours.peak_gb, "trl": theirs.peak_gb},
        "trl_micro_batch": micro_batch,
    }


def _trl_micro_batches(model: Model, episodes: list[Episode]) -> list[int]:
    """List those that may fit the device, the largest first."""
    shape = SHAPES[model.shape]
    longest = max(len(row.ids) for episode in episodes for row in episode.rows())
    row_bytes = TRL_BYTES_IN_WIDTHS * shape["hidden_size"] * shape["num_hidden_layers"] * longest
    memory = choose_hardware(model.settings()).memory_bytes
    return [
        size
        for size in (64, 32, 16, 8, 4, 2, 1)
        if size <= len(episodes) and size * row_bytes < 0.85 * memory
    ]


def measurements(model: Model, workloads: list[str]) -> Iterator[tuple[str, Callable[[], Any]]]:
    yield "gradient", lambda: run_isolated(gradient_error, model)
    yield "sampler", lambda: run_isolated(sampler_rates, model)
    for name in workloads:
        yield name, lambda name=name: against_trl(model, WORKLOADS[name])


def attempt(measure: Callable[[], Any]) -> Any:
    """Return the figures, or why there are none."""
    try:
        return measure() or "out of memory"
    except TimeoutError:
        return "out of time"
    except EOFError:  # its process has printed the error
        return "failed"


def measure_shape(shape: str, options: argparse.Namespace, uses_vllm: bool) -> dict[str, Any]:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = run_isolated(save_random_model, Path(scratch), shape, sample_texts())
        model = Model(shape, folder, options.device, LORA_RANKS.get(shape, 0), uses_vllm)
        for name, measure in measurements(model, options.workload or list(WORKLOADS)):
            results[name] = attempt(measure)
            log(f"{shape}, {name}: {results[name]}")
    return results


def has_a_wrong_gradient(results: dict[str, Any] | str) -> bool:
    errors = results["gradient"] if isinstance(results, dict) else None
    return isinstance(errors, dict) and not errors["tree"] <= 2 * errors["flat_rows"] + MAX_GRADIENT_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: both of Qwen3")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--no-vllm", action="store_true", help="TRL samples with generate, even beside vLLM")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Pass --device cpu --shape toy to try the command without one.")

    import_once([run_sapwood.__module__, run_trl.__module__, "transformers.models.qwen3.modeling_qwen3"])
    has_vllm = bool(find_spec("vllm"))
    uses_vllm = has_vllm and options.device == "cuda" and not options.no_vllm
    end_within(60 * options.minutes - EXIT_SECONDS)
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "cpu",
        "trl_samples_with": "vllm" if uses_vllm else "generate",
        "vllm_is_installed": has_vllm,
    }
    shapes = options.shape or ["Qwen3-0.6B", "Qwen3-4B"]
    for shape in shapes:
        results[shape] = attempt(functools.partial(measure_shape, shape, options, uses_vllm))
    print(json.dumps(results, indent=2))
    if any(has_a_wrong_gradient(results[shape]) for shape in shapes):
        sys.exit("The tree's gradient is further from that in float32 than rounding explains.")


if __name__ == "__main__":
    main()
