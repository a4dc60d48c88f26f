"""A user's method that has every power of a built-in one."""

import functools
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from sapwood import Credited, InputError
from sapwood.algorithms import Estimator, FileName, Needs, Options, Preset, piece


class BonusOptions(Options):
    may_change_on_resume = frozenset({"verbose"})

    bonus: float = Field(default=0.5, ge=0)
    words: FileName | None = None
    api_key: str = ""
    verbose: bool = False


@dataclass
class Words:
    words: list
    digest: str


def read_words(recipe, *, options: BonusOptions):
    text = Path(options.words).read_text() if options.words else ""
    return Words(text.split(), digest=text)


def refuse_long_runs(recipe, *, envs):
    if recipe.steps > 1000:
        raise InputError(f"{len(envs)} environment cannot take so many steps.")


class Length(Estimator):
    """Learns to predict 1 at the end of each turn."""

    def positions(self, row):
        return row.turn_ends

    def fit(self, credited, estimates):
        def loss(outputs, indices):
            return (outputs - 1).square().sum()

        episodes = [entry.episode for entry in credited]
        return {"length/loss": self.model.fit(episodes, self.positions, loss, tokenwise=True)}


@piece(
    "credit",
    "bonus",
    needs=Needs(compares_episodes=True),
    checks=[refuse_long_runs],
    data={"words": read_words},
    extras={"ends": Length},
)
def with_bonus(groups, *, words, ends, metrics, options: BonusOptions):
    metrics["bonus"] = options.bonus
    metrics["words"] = len(words.words)
    for group in groups:
        for episode in group.episodes:
            yield Credited(episode, episode.reward + options.bonus - ends[episode.id][-1])


BONUS = Preset("bonus", credit=with_bonus, loss="cispo", bonus=0.25, critic={"warmup_steps": 0})


class GammaOptions(Options):
    gamma: float = 0.5


def own_gamma(groups, *, options: GammaOptions):
    return []


def with_defaults(groups, *, metrics, teacher=3, options=4, gamma=5):
    """Only `gamma` is a key that every `[algorithm]` has."""
    metrics.update(teacher=teacher, options=options, gamma=gamma)
    return []


def plain(groups):
    return []


def wrapping(function):
    @functools.wraps(function)
    def wrapper(groups):
        return function(groups)

    return wrapper


wrapped = wrapping(plain)
with_less_gamma = functools.partial(with_defaults, teacher=0)
WRAPPED = Preset("wrapped", credit=wrapped, stages=[{"steps": 1, "algorithm": {"credit": with_less_gamma}}])
NAMELESS = Preset("nameless", credit=lambda groups: [])
MISSPELT = Preset("misspelt", stages=[{"step": 1}])


@piece(
    "credit",
    "picky",
    needs=lambda options: Needs(whole_step=options.verbose),
    checks=[lambda recipe, gamma: 1 / gamma],
)
def picky(groups, *, options: "BonusOptions | None" = None):
    return []


def unannotated(groups, options):
    return []


@piece("credit", "unfit", extras={"ends": Estimator})
def unfit(groups, ends):
    return []
