from collections.abc import Sequence

from sapwood.cli.text import clock, say
from sapwood.config.listings import Listing


def show_list(recipes: Sequence[Listing], algorithms: Sequence[str], envs: Sequence[str]) -> None:
    rows = [("Recipe", "Command", "Download", "Steps", "On one CPU core", "Needs"), *map(_row, recipes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        say("  ".join(map(str.ljust, row, widths)).rstrip(), "" if number else "bold")
    say("\n* Shows only the mechanics: on its laptop model, it has not been shown to learn in every seed.")
    say("An [extra] is installed by: pip install '.[extra]'")
    say(f"\nAlgorithms: {', '.join(algorithms)}")
    say(f"\nEnvironments: {', '.join(envs)}")


def _row(recipe: Listing) -> tuple[str, ...]:
    gpus = [f"{recipe.gpus} GPU" + "s" * (recipe.gpus > 1)] if recipe.gpus else []
    return (
        recipe.name + " *" * recipe.mechanics_only,
        recipe.command,
        f"{recipe.download_gb:g} GB" if recipe.download_gb else "none",
        str(recipe.steps or "none"),
        f"{clock(max(1, recipe.timing.seconds))} {recipe.timing.of}" if recipe.timing else "not timed",
        ", ".join([*gpus, *(f"[{extra}]" for extra in recipe.extras), *recipe.programs]),
    )
