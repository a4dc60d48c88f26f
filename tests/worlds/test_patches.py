"""Patches, which change a world from its recipe."""

import pytest

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.envs.catalog import find_env
from tests.support import library
from tests.support.chat import play_moves
from tests.support.faulty_libraries import STRICT, VAGUE


def patched(*patches, moves):
    return play_moves(f"{library.__file__}:Library", moves, env__patches=list(patches))


def test_a_patchs_tool_runs_in_the_sandbox_on_the_episodes_state(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("key")
    code = f'''{STRICT}
def peek(self, path: str = {str(secret)!r}):
    """Read a file."""
    return open(path).read()

def quit(self):
    self.rows("DELETE FROM loans")
    raise SystemExit
'''
    done = patched({"code": code}, moves=["lend 9 Ben", "lend 9 Cem", "peek", "quit", "look 9"])
    assert [exchange.status for exchange in done.exchanges] == [
        "ok",
        "invalid",
        "tool_error",
        "tool_error",
        "ok",
    ]
    assert "FileNotFoundError" in done.exchanges[2].results[0] and "Ben" in done.exchanges[4].results[0]


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"code": "def lend(:"}, "is no Python"),
        ({"code": "x = 1"}, "has no tool"),
        ({"code": "def lend(self, book): pass"}, "one of the types"),
        ({"code": "def verify(self): pass"}, "`verify` of its own"),
        ({"sql": "VACUUM INTO 'copy.db'"}, "In a patch, `sql` fails"),
        ({"sql": "PRAGMA hard_heap_limit = 1"}, "not authorized"),
        ({"sql": "UPDATE books SET pages = date('now')"}, "differs each time"),
        ({"enforce": ["A book is lent onc"]}, "Did you mean A book is lent once"),
        ({"templates": [{"name": "lent", "most": 1}]}, "Did you mean lend"),
        ({"claims": [{"says": "A loan shows", "holds": "SELECT 1"}]}, "twice"),
        ({"template": []}, "template"),
    ],
)
def test_a_bad_patch_is_named(patch, message):
    with pytest.raises(InputError, match=message):
        patched(patch, moves=[])


def test_only_a_world_is_patched():
    with pytest.raises(InputError, match="is none"):
        find_env(load_recipe("rooms", {"env.patches": [VAGUE]}).env)
