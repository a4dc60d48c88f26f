"""Reads Parquet files and Hugging Face data sets."""

from pathlib import Path
from typing import Any

from sapwood.core.extras import optional
from sapwood.envs.datasets.splits import SPLIT_NAMES
from sapwood.envs.files.rows import MAX_BYTES, Record, bad_file, too_large

HUB = "hf:"


def read_parquet(path: Path) -> list[Record]:
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            # The metadata has the size after decompression, so a huge file is refused unread.
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise too_large(path)
            rows = file.read().to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise bad_file(path, f"cannot be read as Parquet ({error}). Check the file.") from None
    return [Record(f"row {number}", row) for number, row in enumerate(rows, 1)]


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def read_dataset(source: str) -> list[Record]:
    """Read `hf:NAME[:CONFIG[:SPLIT]]`, or a folder that `save_to_disk` wrote."""
    datasets = optional("datasets", "datasets")
    name, _, rest = source.removeprefix(HUB).partition(":")
    config, _, split = rest.partition(":")
    try:
        if source.startswith(HUB):
            loaded: Any = datasets.load_dataset(name, config or None, split=split or None)
        else:
            loaded = datasets.load_from_disk(source)
    except Exception as error:  # the hub, the network and Arrow each have their own
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise bad_file(source, f"cannot be loaded ({cause}). Write hf:NAME[:CONFIG[:SPLIT]].") from None
    parts = dict(loaded) if isinstance(loaded, dict) else {"": loaded}
    if len(parts) > 1 and not parts.keys() <= SPLIT_NAMES.keys():
        raise bad_file(source, f"it has the splits {', '.join(parts)}. Name one, as in hf:NAME:CONFIG:SPLIT.")
    # A slice, such as train[:1000], has the size of the whole.
    if sum(part.data.nbytes for part in parts.values()) > MAX_BYTES and "[" not in split:
        raise too_large(source)
    records = []
    for label, part in parts.items():
        split_column = {"split": label} if len(parts) > 1 else {}
        for number, row in enumerate(part.to_list(), 1):
            records.append(Record(f"{label} row {number}".lstrip(), row | split_column))
    return records
