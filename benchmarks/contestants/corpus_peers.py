"""The recipe's peers: `corpus_peers.py alone|datasets CORPUS TOKENIZER OUT`. Each prints JSON."""

import hashlib
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers

LENGTH, SEPARATOR, PROCESSES = 1024, 50256, 2

tokenizers.set_max_threads(1)
TOKENIZER = tokenizers.Tokenizer.from_file(sys.argv[3]).compile()


def count_tokens(path):
    import pyarrow.parquet as pq

    batches = pq.ParquetFile(path).iter_batches(1000, columns=["text"], use_threads=False)
    return sum(len(one) for b in batches for one in TOKENIZER.encode_batch(b["text"].to_pylist()))


def alone(files, _):
    """Read the text and tokenise it, keeping and writing nothing."""
    with ProcessPoolExecutor(PROCESSES) as pool:
        return {"tokens": sum(pool.map(count_tokens, files))}


def tokenise(batch):
    encodings = TOKENIZER.encode_batch(batch["text"])
    tokens = [np.from_dlpack(one.ids_dlpack).astype(np.uint16) for one in encodings]
    return {"tokens": tokens, "digest": [hashlib.sha256(one).digest() for one in tokens]}


def pack(batch):
    end = np.array([SEPARATOR], np.uint16)
    tokens = np.concatenate([part for one in batch["tokens"] for part in (one, end)])
    lengths = np.diff([*range(0, len(tokens), LENGTH), len(tokens)])
    padded = np.pad(tokens, (0, -len(tokens) % LENGTH), constant_values=SEPARATOR)
    return {"tokens": padded.astype(np.uint16).reshape(-1, LENGTH), "length": lengths}


def with_datasets(files, out):
    """Run the recipe's three steps. The result stays in the cache, as Arrow files."""
    import datasets

    datasets.disable_progress_bars()
    each = {"batched": True, "num_proc": PROCESSES}
    data = datasets.Dataset.from_parquet(files, cache_dir=out, num_proc=PROCESSES)
    data = data.map(tokenise, remove_columns=data.column_names, **each)
    first = {}
    for number, digest in enumerate(data.data["digest"].to_pylist()):
        first.setdefault(digest, number)
    data = data.select(first.values()).remove_columns("digest")
    packs = data.with_format("numpy", dtype=np.uint16).map(pack, **each)
    return {"files": [file["filename"] for file in packs.cache_files]}


if __name__ == "__main__":
    name, corpus, _, out = sys.argv[1:]
    files = sorted(map(str, Path(corpus).iterdir()))
    print(json.dumps({"alone": alone, "datasets": with_datasets}[name](files, out)))
