"""Embeds pictures with a model that `torch.export.save` wrote. See docs/recipes.md."""

import functools
import io

import numpy as np
import torch
from PIL import Image


@functools.cache
def load(path):
    return torch.export.load(path).module()


def prepare_batch(batch, model, size=224):
    pictures = (Image.open(io.BytesIO(data)) for data in batch["data"].to_pylist())
    pixels = np.stack([picture.convert("RGB").resize((size, size)) for picture in pictures])
    with torch.inference_mode():
        embeddings = load(model)(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    return {"embedding": embeddings, **{n: batch[n] for n in batch.schema.names if n != "data"}}
