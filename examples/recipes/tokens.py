"""Tokenises the `text` column of a table. See docs/recipes.md."""

import functools
import os

import numpy as np
import tokenizers
from tokenizers import Tokenizer


@functools.cache
def load(name, dtype):
    """Each worker loads it once. The workers fill the cores, so it needs no threads of its own."""
    tokenizers.set_max_threads(1)
    read = Tokenizer.from_file if os.path.isfile(name) else Tokenizer.from_pretrained
    tokenizer = read(name).compile()
    if tokenizer.get_vocab_size() - 1 > np.iinfo(dtype).max:
        raise ValueError(f"The ids of {name} don't fit {dtype}. Give both hooks dtype=int32.")
    return tokenizer


def prepare_batch(batch, tokenizer="openai-community/gpt2", dtype="uint16"):
    encodings = load(tokenizer, dtype).encode_batch(batch["text"].drop_null().to_pylist())
    return {"tokens": [np.from_dlpack(one.ids_dlpack).astype(dtype) for one in encodings]}
