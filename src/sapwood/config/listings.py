"""What each built-in recipe needs, and what to expect of it."""

from dataclasses import dataclass
from importlib import resources
from typing import Literal

from pydantic import TypeAdapter

from sapwood.config.algorithm_table import model_options
from sapwood.config.files import builtin_names, read_recipe
from sapwood.config.loader import load_recipe
from sapwood.config.settings import TINY
from sapwood.config.stages import stages_of

# Written by `python -m benchmarks.recipes`.
TIMINGS = resources.files("sapwood.config") / "timings.json"

_GIGABYTES = {
    TINY: 0.0,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.3,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0.7,
    "HuggingFaceTB/SmolVLM-256M-Instruct": 0.5,
    "Qwen/Qwen3-4B-Instruct-2507": 8.0,
    "Qwen/Qwen3-8B": 16.4,
    "sentence-transformers/all-MiniLM-L6-v2": 0.1,
}
_EXTRAS = {
    "babyai": ["babyai", "evo-bench", "hsi"],
    "browser": ["browser"],
    "math": ["math"],
    "ray": ["eight-gpus"],
    "search": ["search"],
    "textarena": ["spiral"],
    "textworld": ["textworld"],
    "vision": ["vision"],
}
_PROGRAMS = {
    "bubblewrap": ["absolute-zero", "code", "faraday", "lean", "t1", "terminal"],
    "chromium": ["browser"],
    "lean": ["lean"],
}
_GPUS = {"gpu-24gb": 1, "gpu-80gb": 1, "eight-gpus": 8}
# With their own model, these gain in every seed of a study, or are the failure that they set out to be.
_SHOWN_TO_WORK = {
    "babyai",
    "browser",
    "dark-room",
    "envrigger",
    "hsi",
    "lean",
    "quickstart",
    "rooms",
    "vision",
}


@dataclass(frozen=True)
class Timing:
    """How long a recipe takes on one CPU core."""

    seconds: float
    of: str  # such as "a step"


@dataclass(frozen=True)
class Listing:
    """A built-in recipe's line in `sapwood list`."""

    name: str
    command: Literal["train", "evolve"]
    steps: int | None  # None if nothing is trained
    download_gb: float
    extras: list[str]
    programs: list[str]
    gpus: int
    timing: Timing | None
    mechanics_only: bool  # it runs on a laptop's model, but has not been shown to teach one


def timings() -> dict[str, Timing]:
    return TypeAdapter(dict[str, Timing]).validate_json(TIMINGS.read_bytes())


def listings() -> list[Listing]:
    measured = timings()
    return [_listing(name, measured.get(name)) for name in builtin_names()]


def _listing(name: str, timing: Timing | None) -> Listing:
    recipe = load_recipe(name)
    models = (recipe.model, recipe.reward.judge, *(role.model for role in recipe.roles.values()))
    names = {model.name for model in models if model}
    for stage in stages_of(recipe):
        names.update(model_options(stage.recipe.algorithm).values())
    return Listing(
        name=name,
        command="evolve" if "evolve" in read_recipe(name) else "train",
        steps=None if recipe.evolve.frozen else recipe.steps,
        download_gb=round(sum(_GIGABYTES[model] for model in names), 1),
        extras=[extra for extra, recipes in _EXTRAS.items() if name in recipes],
        programs=[program for program, recipes in _PROGRAMS.items() if name in recipes],
        gpus=_GPUS.get(name, 0),
        timing=timing,
        mechanics_only=name not in _SHOWN_TO_WORK and name not in _GPUS,
    )
