"""Games of Gymnasium and TextWorld."""

import pytest

from sapwood import InputError
from tests.support.chat import play_moves


def test_gymnasium_plays_any_discrete_game():
    lake = {"env__id": "FrozenLake-v1", "env__actions": ["left", "down", "right", "up"]}
    lake["env__arguments"] = {"is_slippery": False, "render_mode": "ansi"}
    played = play_moves("gymnasium", ["jump", "down", "Down.", "right", "down", "right", "right"], **lake)
    assert played.opening[0].text.startswith("[S]FFF") and played.exchanges[0].status == "invalid"
    assert played.solved and not play_moves("gymnasium", ["right", "down"], **lake).solved
    with pytest.raises(InputError, match="must be Discrete"):
        play_moves("gymnasium", [], env__id="Pendulum-v1")


def test_textworld_never_passes_on_a_command_of_the_interpreter():
    played = play_moves("textworld", ["save"])
    assert played.exchanges[0].status == "invalid" and len(played.opening[0].text.partition(" =- ")[2]) > 20
