"""Reads compressed JSON Lines as a peer does, and prints the number of rows: PEER CACHE FILE..."""

import sys


def with_pyarrow(cache: str, files: list[str]) -> int:
    """Only parses, on all cores, and keeps nothing."""
    import pyarrow.json

    return sum(pyarrow.json.read_json(file).num_rows for file in files)


def with_datasets(cache: str, files: list[str]) -> int:
    import datasets

    datasets.disable_progress_bars()
    return len(
        datasets.load_dataset("json", data_files=files, cache_dir=cache, num_proc=2)["train"]
    )


if __name__ == "__main__":
    peer, cache, *files = sys.argv[1:]
    print(globals()[f"with_{peer}"](cache, files))
