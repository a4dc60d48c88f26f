"""The bounds of the adapters' options."""

import pytest

from sapwood import InputError
from sapwood.train import dry_run


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"name": "bfcl", "categories": []}, "env.categories cannot be"),
        ({"name": "mcp", "command": "python shop.py"}, "env.command is a list"),
        ({"name": "mcp", "command": ["x"], "variables": ["sk-1"]}, "env.variables: (?!.*sk-1)"),
        ({"name": "openenv", "url": "http://127.0.0.1", "full_reward": 0}, "greater than 0"),
    ],
)
def test_an_options_bounds_hold(env, message):
    with pytest.raises(InputError, match=message):
        dry_run("quickstart", overrides={"env.name": env["name"], "env": env})
