"""How far a model's Kuhn poker is from the equilibrium, exactly."""

import itertools
from collections.abc import Mapping
from statistics import fmean

import torch

from sapwood import Message
from sapwood.config.loader import amended, load_recipe
from sapwood.core.episode import Row
from sapwood.harness.team import TeamHarness
from sapwood.runs.folder import RunFolder
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.placement import placed_agent
from sapwood.tasks.games import SEATS
from sapwood.tasks.kuhn import CARDS, CHOICES, History, Strategy, payoff, question


def exploitability(strategy: Strategy) -> float:
    """What the best reply to it wins in a hand, as the mean of both seats. 0 at an equilibrium."""

    def value(seat: int, card: str, beliefs: Mapping[str, float], history: History) -> float:
        """For the replying player. `beliefs` are the chances of each other card and of its moves so far."""
        if history not in CHOICES:
            deals = {other: (other, card) if seat else (card, other) for other in beliefs}
            return (-1) ** seat * sum(p * payoff(deals[other], history) for other, p in beliefs.items())
        values = []
        is_ours = len(history) % 2 == seat
        for is_bold, move in enumerate(CHOICES[history][1]):
            odds = {c: 1.0 if is_ours else abs(1 - is_bold - strategy(c, history)) for c in beliefs}
            values.append(value(seat, card, {c: p * odds[c] for c, p in beliefs.items()}, (*history, move)))
        return max(values) if is_ours else sum(values)

    hands = itertools.product(range(len(SEATS)), CARDS)
    return fmean(value(seat, card, {c: 0.5 for c in CARDS if c != card}, ()) for seat, card in hands)


def strategy_of(folder: RunFolder, model: str | None = None) -> Strategy:
    """From the model's own probabilities at all twelve choices. By default, of the run's starting model."""
    recipe = amended(load_recipe(folder.recipe), {"model.name": model} if model else {})
    with open_run(recipe) as run, placed_agent(run) as agent:
        team = agent.harnesses[""]
        assert isinstance(team, TeamHarness)
        rows = {key: _row(team, *key) for key in itertools.product(CARDS, CHOICES)}
        with torch.no_grad():
            logprobs, _ = agent.policy.network.logprobs(list(rows.values()), recipe.rollout.temperature)
    chances = dict(zip(rows, logprobs.exp().tolist(), strict=True))
    return lambda card, history: chances[card, history]


def before_and_after(folder: RunFolder) -> tuple[float, float]:
    return exploitability(strategy_of(folder)), exploitability(strategy_of(folder, str(folder.model)))


def _row(team: TeamHarness, card: str, history: History) -> Row:
    """Up to the token that decides on the bold move."""
    harness = team.roles[SEATS[len(history) % 2]]
    earlier = list[Message]()
    if len(history) == 2:
        earlier = [Message.of("user", question(card, ())), Message.of("assistant", history[0])]
    messages = harness.first_messages([*earlier, Message.of("user", question(card, history))])
    passive, bold = (
        harness.token_client.tokenize_demonstration(
            [*messages, Message.of("assistant", move)], [len(messages)]
        )[0]
        for move in CHOICES[history][1]
    )
    fork = (passive.reply_ids[0], bold.reply_ids[0])
    place = len(bold.added_ids)
    assert fork[0] != fork[1]
    return Row([*bold.added_ids, fork[1]], [place], allowed_ids={place: fork})
