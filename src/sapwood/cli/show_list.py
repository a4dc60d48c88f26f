"""The output of `sapwood list`."""

from collections.abc import Sequence

from sapwood.cli.output import echo, format_count, format_duration
from sapwood.config.listings import Listing


def show_list(recipes: Sequence[Listing], algorithms: Sequence[str], envs: Sequence[str]) -> None:
    rows = [("Recipe", "Command", "Download", "Steps", "On one CPU core", "Needs"), *map(_row, recipes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    echo(header, "bold")
    for line in lines:
        echo(line)
    echo("\n* Shows only the mechanics: on its laptop model, it has not been shown to learn in every seed.")
    echo("An [extra] is installed by: pip install '.[extra]'")
    echo(f"\nAlgorithms: {', '.join(algorithms)}")
    echo(f"\nEnvironments: {', '.join(envs)}")


def _row(recipe: Listing) -> tuple[str, ...]:
    needs = [format_count(recipe.gpus, "GPU")] if recipe.gpus else []
    needs += [f"[{extra}]" for extra in recipe.extras]
    needs += recipe.programs
    timing = "not timed"
    if recipe.timing:
        timing = f"{format_duration(max(1, recipe.timing.seconds))} {recipe.timing.of}"
    return (
        f"{recipe.name} *" if recipe.mechanics_only else recipe.name,
        recipe.command,
        f"{recipe.download_gb:g} GB" if recipe.download_gb else "none",
        str(recipe.steps or "none"),
        timing,
        ", ".join(needs),
    )
