"""Tokenises the `text` column of a table. See docs/recipes.md."""

import functools
import os

import numpy as np
import tokenizers
from tokenizers import Tokenizer

# Version 1 is faster, and transformers 5 needs an earlier one.
IS_VERSION_1 = hasattr(Tokenizer, "compile")


@functools.cache
def load(name, dtype):
    """Load the tokenizer, once in each worker. The workers fill the cores: it gets one thread."""
    read = Tokenizer.from_file if os.path.isfile(name) else Tokenizer.from_pretrained
    tokenizer = read(name)
    if IS_VERSION_1:
        tokenizers.set_max_threads(1)
        tokenizer = tokenizer.compile()
    else:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if tokenizer.get_vocab_size() - 1 > np.iinfo(dtype).max:
        raise ValueError(f"The ids of {name} don't fit {dtype}. Give both hooks dtype=int32.")
    return tokenizer


def prepare_batch(batch, tokenizer="openai-community/gpt2", dtype="uint16"):
    loaded, texts = load(tokenizer, dtype), batch["text"].drop_null().to_pylist()
    if IS_VERSION_1:
        tokens = (np.from_dlpack(one.ids_dlpack) for one in loaded.encode_batch(texts))
    else:
        tokens = (one.ids for one in loaded.encode_batch_fast(texts))
    return {"tokens": [np.array(ids, dtype) for ids in tokens]}
