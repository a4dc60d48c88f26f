"""python -m benchmarks.sampler.drafts: how often speculative decoding could guess a sampled token.

A draft is what last followed the longest match of the context's end, in all that the step has seen.
A wrong draft costs a token's arithmetic, and a right one saves only reading the weights and the cache again.
"""

import json
from collections.abc import Iterator, Sequence

from benchmarks.step_time.workloads import WORKLOADS
from sapwood.algorithms.method import methods_of
from sapwood.core.episode import Episode
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.placement import placed_agent
from sapwood.train.state import TrainState

LONGEST_MATCH = 4


def share_guessed(episodes: Sequence[Episode]) -> float:
    following: dict[tuple[int, ...], int] = {}
    hits = []
    for pass_tokens in _passes(episodes):
        for context, token, is_sampled in pass_tokens:
            if is_sampled:
                guesses = (following[end] for end in _ends(context) if end in following)
                hits.append(next(guesses, None) == token)
        for context, token, _ in pass_tokens:
            following.update(dict.fromkeys(_ends(context), token))
    return sum(hits) / len(hits)


def _ends(context: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [context[-length:] for length in range(LONGEST_MATCH, 0, -1)]


def _passes(episodes: Sequence[Episode]) -> Iterator[list[tuple[tuple[int, ...], int, bool]]]:
    """Yield the tokens of each pass with the ends of their contexts. The episodes advance side by side."""
    for index in range(max(len(episode.turns) for episode in episodes)):
        turns = [episode.turns[index] for episode in episodes if index < len(episode.turns)]
        texts = [((*turn.added_ids, *turn.reply_ids), len(turn.added_ids)) for turn in turns]
        yield [(_end(ids, at), ids[at], False) for ids, start in texts for at in range(start)]
        for offset in range(max(len(turn.reply_ids) for turn in turns)):
            places = [(ids, start + offset) for ids, start in texts if start + offset < len(ids)]
            yield [(_end(ids, at), ids[at], True) for ids, at in places]


def _end(ids: tuple[int, ...], at: int) -> tuple[int, ...]:
    return ids[max(0, at - LONGEST_MATCH) : at]


def main() -> None:
    for name, workload in WORKLOADS.items():
        recipe = workload.recipe()
        with open_run(recipe) as run, placed_agent(run, trains=True) as agent:
            batch = TrainState(agent, methods_of(recipe), run.datasets("train")).collect_rollouts(1)
        print(json.dumps({"workload": name, "share_guessed": share_guessed(batch.episodes)}), flush=True)


if __name__ == "__main__":
    main()
