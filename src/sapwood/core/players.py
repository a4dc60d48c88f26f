"""Splitting a multi-agent episode into one single-agent episode for each player.

Advantage estimators and the learner see only these player episodes, so none of them needs to know of teams.
The id of one is that of the team's episode, a slash, and the player's name.
"""

from collections.abc import Iterable
from dataclasses import replace

from sapwood.core.episode import AGENT, Episode, Group, Score, Turn, own_reward

OWN = "own"  # the channel for what a player's own reward has outside the range from 0 to 1


def split_by_player(episode: Episode) -> list[Episode]:
    """Return each player's episode, in the order of their first turns.

    A single-agent episode, or one that has been split already, comes back as it is.
    """
    if _is_player_episode(episode) or not is_multi_agent(episode):
        return [episode]
    players = dict.fromkeys(turn.player for turn in episode.turns)
    return [_player_episode(episode, player) for player in players]


def is_multi_agent(episode: Episode) -> bool:
    """Return whether it is a team's episode, or one player's share of that."""
    return episode.kind != "prediction" and role_of(episode) != AGENT


def role_of(episode: Episode) -> str:
    """Return the role of a player's episode."""
    return episode.turns[0].role if episode.turns else AGENT


def team_episode_id(episode: Episode) -> str:
    """Return the id of the episode that a player's episode was split from."""
    return episode.id.partition("/")[0]


def groups_for_credit(groups: Iterable[Group], *, per_role: bool) -> list[Group]:
    """Split every episode by player. With `per_role`, each role of a group becomes a group of its own."""
    regrouped: list[Group] = []
    for group in groups:
        members: dict[str, list[Episode]] = {}
        for whole in group.episodes:
            for episode in split_by_player(whole):
                if not is_multi_agent(episode):
                    members.setdefault(group.id, []).append(episode)
                elif episode.sampled_tokens:  # a frozen role has none, and is left out
                    group_id = f"{group.id}/{role_of(episode)}" if per_role else group.id
                    members.setdefault(group_id, []).append(replace(episode, group_id=group_id))
        regrouped += [Group(group_id, tuple(episodes)) for group_id, episodes in members.items()]
    return regrouped


def _is_player_episode(episode: Episode) -> bool:
    """Only `_player_episode` puts a slash into an id."""
    return "/" in episode.id


def _player_episode(episode: Episode, player: str) -> Episode:
    turns = _player_turns(episode, player)
    score = episode.score
    if score:
        score = _player_score(score, turns[0], is_demonstration=episode.kind == "demonstration")
    branch = episode.branch
    if branch:
        inherited = sum(turn.player == player for turn in episode.turns[: branch.turn])
        branch = replace(branch, parent=f"{branch.parent}/{player}", turn=inherited)
    moved_last = episode.turns[-1].player == player
    return replace(
        episode,
        id=f"{episode.id}/{player}",
        turns=turns,
        score=score,
        last_observation=episode.last_observation if moved_last else (),
        branch=branch,
    )


def _player_turns(episode: Episode, player: str) -> tuple[Turn, ...]:
    """Return the player's turns, with the shaping of the whole team.

    Shaping that came with another player's turn goes to this player's latest turn, or else to its first.
    """
    turns = [turn for turn in episode.turns if turn.player == player]
    shapings: list[dict[str, float]] = [{} for _ in turns]
    taken = 0
    for turn in episode.turns:
        if turn.player == player:
            taken += 1
        shaping = shapings[max(taken - 1, 0)]
        for name, value in turn.shaping.items():
            shaping[name] = shaping.get(name, 0.0) + value
    return tuple(replace(turn, shaping=shaping) for turn, shaping in zip(turns, shapings, strict=True))


def _player_score(score: Score, turn: Turn, *, is_demonstration: bool) -> Score:
    """Put the player's own reward in the place of success, for the estimators that read success alone."""
    reward = own_reward(score.own, turn.role, turn.seat)
    if reward is None or is_demonstration:  # a reference solution is right for every player
        return replace(score, own={})
    success = min(1.0, max(0.0, reward))
    return Score(success, {**score.shaping, OWN: reward - success}, score.assertions)
