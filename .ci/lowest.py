"""Prints the lowest version that pyproject.toml allows of each dependency, with those of any extras named."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra]]
for requirement in [*project["dependencies"], *extras]:
    print(requirement.replace(">=", "=="))
