"""A corpus of 16 .jsonl.zst files to shards, beside pyarrow and Hugging Face's datasets."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness import ROOT, Bench, Row, dataprep, timed
from readers import open_reader
from readers.examples import decode_record

FILES, BYTES = 16, 2_000_000_000
DATASETS = ("datasets", "datasets==5.2.0", "tokenizers==1.0.1", "zstandard")
PEERS = ROOT / "benchmarks" / "contestants" / "jsonl_peers.py"


def write_corpus(folder: Path, size: int, files: int = FILES) -> int:
    """Pages of about 2 kB, of made-up words with a language's frequencies. Returns their number."""
    random = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwypvbgk"))
    words = ["".join(random.choice(letters, random.integers(2, 9))) for _ in range(30_000)]
    words[40], words[300], words[400] = "end.\n", "café", '"so"'
    weights = 1 / np.arange(1, len(words) + 1)
    # Pages are cut from one long text, and too far apart for a compressor to match them.
    chosen = random.choice(len(words), min(size // 5, 8_000_000), p=weights / weights.sum())
    text = " ".join(words[number] for number in chosen)
    folder.mkdir()
    count = at = 0
    for number in range(files):
        with pa.output_stream(folder / f"part-{number:02}.jsonl.zst") as file:
            written = 0
            while written < size // files:
                length = int(random.integers(200, 3800))
                at = at + length if at + 2 * length < len(text) else 0
                page = {
                    "id": count,
                    "text": text[at : at + length],
                    "url": f"https://example.org/{words[count % 9973]}/{count}",
                    "language": "en",
                }
                written += file.write(f"{json.dumps(page, ensure_ascii=False)}\n".encode())
                count += 1
    return count


def run(bench: Bench) -> list[Row]:
    corpus, small = bench.scratch / "corpus", bench.scratch / "small"
    rows = write_corpus(corpus, bench.scaled(BYTES))
    write_corpus(small, 100_000, files=1)
    files = sorted(corpus.iterdir())
    datasets = bench.peer_python(*DATASETS)

    def peer(python: str, name: str) -> float:
        done = timed(
            [python, "-P", PEERS, name, bench.fresh("cache"), *files], {"HF_HUB_OFFLINE": "1"}
        )
        assert int(done.stdout) == rows
        return done.seconds

    def convert(*options: str) -> float:
        out = bench.fresh("out")
        done = timed(dataprep("convert", corpus, out, "--workers", 2, "--json", *options))
        assert json.loads(done.stdout)["records"] == rows
        return done.seconds

    times = bench.medians(
        {
            "pyarrow": lambda: peer(sys.executable, "pyarrow"),
            "plain": lambda: convert("--compression", "none", "--no-sync"),
            "convert": convert,
            "datasets": lambda: peer(datasets, "datasets"),
        }
    )
    _check_last_page(bench.scratch / "out", files[-1])
    times |= bench.longer().medians(
        {
            "head": lambda: timed(dataprep("head", corpus)).seconds,
            "small": lambda: timed(dataprep("head", *small.iterdir())).seconds,
        }
    )
    work, peer_name = "2 GB of .jsonl.zst to shards", "`datasets.load_dataset`"
    return [
        Row(work, "pyarrow, only reading", times["convert"], times["pyarrow"]),
        Row(work, peer_name, times["convert"], times["datasets"]),
        Row(f"{work}, neither compressed nor synced", peer_name, times["plain"], times["datasets"]),
        Row("`head` of those files", "`head` of 100 kB", times["head"], times["small"]),
    ]


def _check_last_page(dataset: Path, source: Path) -> None:
    with pa.input_stream(source) as file:
        page = json.loads(file.read().splitlines()[-1])
    reader = open_reader(dataset)
    *_, record = reader.read_records(reader.tasks(1000)[-1])
    found = decode_record(record)
    assert (found["id"], found["text"]) == ([page["id"]], [page["text"].encode()])
