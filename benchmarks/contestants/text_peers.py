"""Reads compressed JSON Lines or CSV as a peer does, and prints the sum of the rows' ids.

Its arguments are PEER FORMAT CACHE FILE...
"""

import sys


def with_pyarrow(format: str, cache: str, files: list[str]) -> int:
    """Only parses JSON Lines, on all cores, and keeps nothing."""
    import pyarrow.json

    return sum(int(pyarrow.json.read_json(file)["id"].to_numpy().sum()) for file in files)


def with_datasets(format: str, cache: str, files: list[str]) -> int:
    import datasets

    datasets.disable_progress_bars()
    table = datasets.load_dataset(format, data_files=files, cache_dir=cache, num_proc=2)["train"]
    return int(table.data["id"].to_numpy().sum())


if __name__ == "__main__":
    peer, format, cache, *files = sys.argv[1:]
    print(globals()[f"with_{peer}"](format, cache, files))
