"""The recipe that packs a corpus, beside its tokenizer alone and Hugging Face's `datasets`."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import ROOT, Bench, Row, dataprep, timed
from benchmarks.text import DATASETS
from readers import open_reader
from readers.examples import decode_numpy

DOCUMENTS, FILES = 200_000, 8
MEAN_WORDS, DUPLICATES = 600, 0.05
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
    counts = {}

    def peer(name: str) -> float:
        done = timed([python, "-P", PEERS, name, corpus, bench.fresh("cache")])
        counts[name] = json.loads(done.stdout)
        return megabytes / done.seconds

    def recipe() -> float:
        documents, packed = bench.fresh("documents"), bench.fresh("packed")
        # The peers don't wait for the disk either.
        shared = ("--raw-arrays", "--compression", "none", "--workers", 2, "--no-sync", "--json")
        tokenising = ("--hook", RECIPES / "tokens.py", "--dedup", "tokens")
        first = timed(
            dataprep("convert", corpus, documents, *tokenising, *shared),
            {"PYTHONPATH": str(folder)},
        )
        last = timed(dataprep("convert", documents, packed, "--hook", RECIPES / "pack.py", *shared))
        counts["ours"] = {"documents": json.loads(first.stdout)["records"]}
        return megabytes / (first.seconds + last.seconds)

    rates = bench.medians(
        {"ours": recipe, "alone": lambda: peer("alone"), "datasets": lambda: peer("datasets")}
    )
    assert counts["ours"] | {"tokens": _tokens_in(bench.scratch / "packed")} == counts["datasets"]
    work = "tokenise, de-duplicate and pack a corpus"
    return [
        Row(work, "only tokenising it", rates["ours"], rates["alone"], "MB/s", "higher"),
        Row(work, "`datasets.map`", rates["ours"], rates["datasets"], "MB/s", "higher"),
    ]


def write_corpus(folder: Path, per_file: int) -> int:
    """Words drawn as often as they occur in Python's own library. Gives the bytes of text."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    found = Counter(
        re.findall(r"[A-Za-z]+[.,]?", " ".join(p.read_text("latin-1") for p in sources))
    )
    words, pool = pa.array(list(found)), np.repeat(range(len(found)), list(found.values()))
    random, size = np.random.default_rng(0), 0
    folder.mkdir()
    earlier = pa.array([], pa.string())
    for number in range(FILES):
        ends = np.cumsum([0, *random.geometric(1 / MEAN_WORDS, per_file)])
        drawn = pa.ListArray.from_arrays(ends, words.take(random.choice(pool, ends[-1])))
        both = pa.concat_arrays([pc.binary_join(drawn, " "), earlier])
        copies = random.integers(len(both), size=per_file)
        earlier = both.take(np.where(random.random(per_file) < DUPLICATES, copies, range(per_file)))
        pq.write_table(pa.table({"text": earlier}), folder / f"{number}.parquet", 1000)
        size += pc.sum(pc.binary_length(earlier)).as_py()
    return size


def _tokens_in(dataset: Path) -> int:
    reader = open_reader(dataset)
    schema = {"length": (reader.metadata.schema or {})["length"]}
    batches = (batch for task in reader.tasks() for batch in reader.read_batches(task))
    return sum(int(decode_numpy(batch, schema)["length"].sum()) for batch in batches)
