"""A team's episode as each of its players had it. Credit rules and the learner see only these."""

from collections.abc import Iterable
from dataclasses import replace

from sapwood.core.episode import AGENT, Episode, Group, Score, Turn, own_reward

OWN = "own"  # the channel of what an own reward has beyond 0 to 1


def split_by_player(episode: Episode) -> list[Episode]:
    """An episode of one agent for each player, in the order of their first turns. A part is its own part."""
    if not is_multi_agent(episode) or "/" in episode.id:
        return [episode]
    return [_part(episode, player) for player in dict.fromkeys(turn.player for turn in episode.turns)]


def is_multi_agent(episode: Episode) -> bool:
    return episode.kind != "prediction" and role_of(episode) != AGENT


def role_of(part: Episode) -> str:
    return part.turns[0].role if part.turns else AGENT


def team_episode_id(part: Episode) -> str:
    return part.id.partition("/")[0]


def groups_for_credit(groups: Iterable[Group], *, per_role: bool) -> list[Group]:
    """The parts that can learn: a group for each task and role, or else for each task."""
    split: list[Group] = []
    for group in groups:
        members: dict[str, list[Episode]] = {}
        for part in (part for episode in group.episodes for part in split_by_player(episode)):
            if not is_multi_agent(part):
                members.setdefault(group.id, []).append(part)
            elif part.sampled_tokens:
                name = f"{group.id}/{role_of(part)}" if per_role else group.id
                members.setdefault(name, []).append(replace(part, group_id=name))
        split += [Group(name, tuple(parts)) for name, parts in members.items()]
    return split


def _part(episode: Episode, player: str) -> Episode:
    turns, branch = _turns(episode, player), episode.branch
    if branch:
        inherited = sum(turn.player == player for turn in episode.turns[: branch.turn])
        branch = replace(branch, parent=f"{branch.parent}/{player}", turn=inherited)
    return replace(
        episode,
        id=f"{episode.id}/{player}",
        turns=turns,
        score=episode.score and _score(episode.score, turns[0], is_shown=episode.kind == "demonstration"),
        last_observation=episode.last_observation if episode.turns[-1].player == player else (),
        branch=branch,
    )


def _turns(episode: Episode, player: str) -> tuple[Turn, ...]:
    """All shaping is the team's. What came with another's turn goes to this player's latest, or its first."""
    own = [turn for turn in episode.turns if turn.player == player]
    shapings, place = [dict[str, float]() for _ in own], -1
    for turn in episode.turns:
        place += turn.player == player
        for name, value in turn.shaping.items():
            shapings[max(place, 0)][name] = shapings[max(place, 0)].get(name, 0.0) + value
    return tuple(replace(turn, shaping=shaping) for turn, shaping in zip(own, shapings, strict=True))


def _score(score: Score, turn: Turn, *, is_shown: bool) -> Score:
    """An own reward takes the place of success, for the rules that read success alone."""
    own = own_reward(score.own, turn.role, turn.seat)
    if own is None or is_shown:  # a reference is right for all
        return replace(score, own={})
    success = min(1.0, max(0.0, own))
    return Score(success, {**score.shaping, OWN: own - success}, score.assertions)
