"""The recipe that packs a corpus, beside its tokenizer alone and Hugging Face's `datasets`."""

from __future__ import annotations

import hashlib
import itertools
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

from benchmarks import content
from benchmarks.harness import ROOT, Bench, Row, dataprep, timed
from benchmarks.text import DATASETS
from readers import open_reader
from readers.examples import decode_batch

DOCUMENTS, FILES = 200_000, 8
LETTERS, DUPLICATES = (200, 6800), 0.05
RECIPES = ROOT / "examples" / "recipes"
PEERS = ROOT / "benchmarks" / "contestants" / "corpus_peers.py"


def run(bench: Bench) -> list[Row]:
    python = bench.peer_python(*DATASETS)
    # The recipe gets the peers' version of tokenizers, which transformers keeps out of ours.
    pin = next(name for name in DATASETS if name.startswith("tokenizers"))
    target = ("--no-deps", "--target", folder := bench.scratch / "tokenizers")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *target, pin], check=True)
    corpus = bench.scratch / "corpus"
    megabytes = write_corpus(corpus, bench.scaled(DOCUMENTS // FILES)) / 1e6
    # Fetched once, so that no contestant's time includes the network.
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    digests = set()

    def peer(name: str) -> float:
        done = timed([python, "-P", PEERS, name, corpus, tokenizer, bench.fresh("cache")])
        if name == "datasets":
            files = json.loads(done.stdout)["files"]
            streams = (pa.ipc.open_stream(pa.memory_map(file)) for file in files)
            digests.add(_digest_tokens(itertools.chain.from_iterable(streams)))
        return megabytes / done.seconds

    def recipe() -> float:
        documents, packed = bench.fresh("documents"), bench.fresh("packed")
        # The peers don't wait for the disk either.
        shared = ("--raw-arrays", "--compression", "none", "--workers", 2, "--no-sync")
        hook = ("--hook", RECIPES / "tokens.py", "--hook-params", f"tokenizer={tokenizer!r}")
        first = timed(
            dataprep("convert", corpus, documents, *hook, "--dedup", "tokens", *shared),
            {"PYTHONPATH": str(folder)},
        )
        last = timed(dataprep("convert", documents, packed, "--hook", RECIPES / "pack.py", *shared))
        digests.add(_digest_tokens(_batches_of(packed)))
        return megabytes / (first.seconds + last.seconds)

    rates = bench.medians(
        {"ours": recipe, "alone": lambda: peer("alone"), "datasets": lambda: peer("datasets")}
    )
    assert len(digests) == 1, "The runs gave different tokens."
    work = "tokenise, de-duplicate and pack a corpus"
    return [
        Row(work, "only tokenising it", rates["ours"], rates["alone"], "MB/s", "higher"),
        Row(work, "`datasets.map`", rates["ours"], rates["datasets"], "MB/s", "higher"),
    ]


def write_corpus(folder: Path, per_file: int) -> int:
    """Write cuts of real prose, some of them twice, and return the bytes of text."""
    documents, random, size = content.documents(*LETTERS), np.random.default_rng(0), 0
    folder.mkdir()
    earlier = pa.array([], pa.string())
    for number in range(FILES):
        both = pa.concat_arrays([pa.array(itertools.islice(documents, per_file)), earlier])
        copies = random.integers(len(both), size=per_file)
        earlier = both.take(np.where(random.random(per_file) < DUPLICATES, copies, range(per_file)))
        pq.write_table(pa.table({"text": earlier}), folder / f"{number}.parquet", 1000)
        size += pc.sum(pc.binary_length(earlier)).as_py()
    return size


def _batches_of(dataset: Path) -> Iterator[pa.RecordBatch]:
    reader = open_reader(dataset)
    for task in reader.tasks():
        for records in reader.read_batches(task):
            yield decode_batch(records, reader.metadata.schema)


def _digest_tokens(batches: Iterable[pa.RecordBatch]) -> str:
    """Hash all the sequences' tokens in order, without the padding, whose places differ."""
    hasher = hashlib.sha256()
    for batch in batches:
        tokens = batch["tokens"].flatten().to_numpy().reshape(len(batch), -1)
        is_real = np.arange(tokens.shape[1]) < batch["length"].to_numpy()[:, np.newaxis]
        hasher.update(tokens[is_real].astype(np.uint16))
    return hasher.hexdigest()
