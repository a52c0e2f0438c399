"""A corpus of 16 .jsonl.zst or .csv.zst files to shards, beside Hugging Face's datasets."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import xxhash

from benchmarks.content import documents
from benchmarks.harness import ROOT, Bench, Row, dataprep, timed
from readers import open_reader
from readers.arrow.buffers import bytes_of
from readers.examples import decode_batch

FILES, BYTES = 16, 2_000_000_000
DATASETS = ("datasets", "datasets==5.2.0", "tokenizers==1.0.1", "zstandard")
PEERS = ROOT / "benchmarks" / "contestants" / "text_peers.py"
_PAGE_CHARACTERS, _ROW_BYTES = (200, 3800), 2090


class Corpus(NamedTuple):
    """The number of pages, whose ids count from 0, and a digest of their texts in order."""

    rows: int
    digest: str


def write_corpus(folder: Path, size: int, files: int = FILES) -> Corpus:
    """Write the same pages of prose, of about 2 kB each, into the subfolders `json` and `csv`."""
    pages, rows = documents(*_PAGE_CHARACTERS), max(size // files // _ROW_BYTES, 1)
    hasher, to_json = xxhash.xxh3_128(), json.JSONEncoder(ensure_ascii=False).encode
    for format in ("json", "csv"):
        (folder / format).mkdir(parents=True)
    for number in range(files):
        written = [
            {"id": n, "text": next(pages), "url": f"https://example.org/{n}", "language": "en"}
            for n in range(number * rows, (number + 1) * rows)
        ]
        with pa.output_stream(folder / "json" / f"part-{number:02}.jsonl.zst") as file:
            file.write(b"".join(f"{to_json(page)}\n".encode() for page in written))
        table = pa.Table.from_pylist(written)
        with pa.output_stream(folder / "csv" / f"part-{number:02}.csv.zst") as file:
            pyarrow.csv.write_csv(table, file)
        hasher.update(bytes_of(table["text"].combine_chunks())[0])
    return Corpus(files * rows, hasher.hexdigest())


def check_records(dataset: Path, corpus: Corpus) -> None:
    """Check that the dataset has each page's id and text, in order."""
    reader, hasher, count = open_reader(dataset), xxhash.xxh3_128(), 0
    for task in reader.tasks():
        for records in reader.read_batches(task):
            pages = decode_batch(records, reader.metadata.schema)
            assert np.array_equal(pages["id"], np.arange(count, count := count + len(pages)))
            hasher.update(bytes_of(pages["text"])[0])
    assert Corpus(count, hasher.hexdigest()) == corpus


def run(bench: Bench) -> list[Row]:
    folder, small = bench.scratch / "corpus", bench.scratch / "small"
    corpus = write_corpus(folder, bench.scaled(BYTES))
    write_corpus(small, 100_000, files=1)
    datasets = bench.peer_python(*DATASETS)

    def peer(python: str, name: str, format: str) -> float:
        files = sorted((folder / format).iterdir())
        command = [python, "-P", PEERS, name, format, bench.fresh("out"), *files]
        done = timed(command, {"HF_HUB_OFFLINE": "1"})
        assert int(done.stdout) == corpus.rows * (corpus.rows - 1) // 2
        return done.seconds

    def convert(format: str, *options: str) -> float:
        out = bench.fresh("out")
        done = timed(dataprep("convert", folder / format, out, "--workers", 2, *options))
        check_records(out, corpus)
        return done.seconds

    plain = ("--compression", "none", "--no-sync")
    times = bench.medians(
        {
            "pyarrow": lambda: peer(sys.executable, "pyarrow", "json"),
            "jsonl plain": lambda: convert("json", *plain),
            "jsonl": lambda: convert("json"),
            "jsonl datasets": lambda: peer(datasets, "datasets", "json"),
            "csv plain": lambda: convert("csv", *plain),
            "csv": lambda: convert("csv"),
            "csv datasets": lambda: peer(datasets, "datasets", "csv"),
        }
    )
    times |= bench.longer().medians(
        {
            "head": lambda: timed(dataprep("head", folder / "json")).seconds,
            "small": lambda: timed(dataprep("head", *(small / "json").iterdir())).seconds,
        }
    )
    rows, name = [], "`datasets.load_dataset`"
    for suffix in ("jsonl", "csv"):
        work, theirs = f"2 GB of .{suffix}.zst to shards", times[f"{suffix} datasets"]
        rows += [
            Row(work, name, times[suffix], theirs),
            Row(f"{work}, neither compressed nor synced", name, times[f"{suffix} plain"], theirs),
        ]
    return [
        *rows,
        Row(rows[0].work, "pyarrow, only reading", times["jsonl"], times["pyarrow"]),
        Row("`head` of 2 GB of .jsonl.zst", "`head` of 100 kB", times["head"], times["small"]),
    ]
