"""Reading one number for each of some positions in a batch of episodes, on the token tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sapwood.core.episode import Episode, Row
from sapwood.core.metrics import Estimates
from sapwood.learn.packing import Packer
from sapwood.learn.passes import Forward, infer


@dataclass(frozen=True, eq=False)
class EpisodeRow:
    """A row whose `sampled` positions are the ones to read."""

    row: Row
    episode_id: str
    indices: range  # of its outputs, among those of the whole batch in order


def episode_rows(
    episodes: Sequence[Episode], select: Callable[[Row], Row] = lambda row: row
) -> list[EpisodeRow]:
    """Return the rows that have positions to read. `select` may choose others than the sampled ones."""
    rows = []
    start = 0
    for episode in episodes:
        for row in map(select, episode.rows()):
            if row.sampled:
                rows.append(EpisodeRow(row, episode.id, range(start, start + len(row.sampled))))
                start += len(row.sampled)
    return rows


def read_outputs(
    episodes: Sequence[Episode], rows: Sequence[EpisodeRow], packer: Packer, forward: Forward
) -> Estimates:
    """Run the episodes' rows through a model without gradients, and return its outputs by episode id."""
    outputs = packer.with_micro_batches(rows, lambda batches: infer(batches, forward))
    by_episode: dict[str, list[float]] = {episode.id: [] for episode in episodes}
    for row in rows:
        by_episode[row.episode_id] += outputs[row].tolist()
    return by_episode
