"""Packages that add environments and algorithms by entry points."""

import json
import sys

import pytest

from sapwood import InputError
from sapwood.core.plugins import installed
from sapwood.runs.folder import RunFolder
from sapwood.train import dry_run, train
from tests.support.runs import sapwood_here


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed package, as pip leaves one."""
    package = tmp_path / "site" / "orchard"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(
        "from sapwood import Credited\n"
        "from tests.support.envs import Parity as Pears\n"
        "GREEDY = {'credit': 'orchard:greedy', 'group_size': 2}\n"
        "def greedy(groups):\n"
        "    return [Credited(episode, 7.0) for group in groups for episode in group.episodes]\n"
    )
    info = tmp_path / "site" / "orchard-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: orchard\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[sapwood.envs]\npears = orchard:Pears\nrotten = orchard.gone:Env\ndirectory = orchard:Pears\n"
        "[sapwood.algorithms]\ngreedy = orchard:GREEDY\nodd = orchard:greedy\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    installed.cache_clear()
    yield
    installed.cache_clear()
    sys.modules.pop("orchard", None)


def test_a_package_adds_an_environment_and_an_algorithm(plugin, recipe, tmp_path):
    listed = json.loads(sapwood_here("list", "--json").stdout)
    assert "pears" in listed["envs"] and "greedy" in listed["algorithms"] and "orchard" not in sys.modules
    train(
        recipe, overrides={"env.name": "pears", "algorithm.name": "greedy", "steps": 1}, out=tmp_path / "run"
    )
    line = json.loads(RunFolder(tmp_path / "run").episodes_path(1).read_text().splitlines()[0])
    assert set(line["advantages"]) == {7.0}
    assert dry_run("quickstart")["env"]["hops"] == 2  # a built-in name cannot be taken
    for key, name, message in [
        ("env.name", "rotten", "from the package orchard, cannot be loaded"),
        ("env.name", "pear", "Did you mean pears"),
        ("env.name", "orchard:Plums", "has no Plums"),
        ("algorithm.name", "odd", "no dict of keys"),
    ]:
        with pytest.raises(InputError, match=message):
            dry_run(recipe, overrides={key: name})
