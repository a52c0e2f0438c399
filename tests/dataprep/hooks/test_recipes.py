"""The recipes of docs/recipes.md, against their libraries used directly, on both engines."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dataprep
from tests.archives import write_tar
from tests.stored import examples_of, manifest_of, records_of

RECIPES = Path(__file__).parents[3] / "examples" / "recipes"

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("spark")]


def on_both_engines(source, out, recipe, **options):
    for engine, folder in (("local", out), ("spark", f"{out}-on-spark")):
        dataprep.convert(source, folder, hook=RECIPES / recipe, engine=engine, **options)
    shards = [manifest_of(Path(folder))["shards"] for folder in (out, f"{out}-on-spark")]
    assert shards[0] == shards[1] and records_of(out) == records_of(Path(f"{out}-on-spark"))
    return examples_of(out)


def test_a_corpus_is_tokenised_de_duplicated_and_packed(parquet, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    numbers = random.Random(0)
    words = (RECIPES / "tokens.py").read_text().split()
    texts = [" ".join(numbers.choices(words, k=numbers.randint(1, 60))) for _ in range(600)]
    texts += [*texts[::7], ""]
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(words))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(saved := str(tmp_path / "tokenizer.json"))
    documents = tmp_path / "documents"
    job = {"raw_arrays": True, "dedup": "tokens", "hook_params": {"tokenizer": saved}}
    on_both_engines(table := parquet({"text": texts}), documents, "tokens.py", **job)
    job = {"raw_arrays": True, "hook_params": "length=128;separator=999"}
    packs = on_both_engines(documents, tmp_path / "packed", "pack.py", **job)
    assert {len(pack["tokens"][0]) for pack in packs} == {256}
    stored = [np.frombuffer(p["tokens"][0], "<u2")[: p["length"][0]] for p in packs]
    expected = [[*map(vocabulary.get, text.split()), 999] for text in dict.fromkeys(texts)]
    assert np.concatenate(stored).tolist() == np.concatenate(expected).tolist()
    job = {"hook_params": {"tokenizer": saved}, "dedup": "tokens", "workers": 1}
    dataprep.convert(table, plain := tmp_path / "plain", hook=RECIPES / "tokens.py", **job)
    job = {"hook_params": "length=128;separator=999", "workers": 1}
    dataprep.convert(plain, out := tmp_path / "plain-packed", hook=RECIPES / "pack.py", **job)
    stored = [pack["tokens"][: pack["length"][0]] for pack in examples_of(out)]
    assert np.concatenate(stored).tolist() == np.concatenate(expected).tolist()


def test_pictures_are_embedded_and_then_filtered(tmp_path, out):
    import torch

    pixels = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)
    files = []
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
        files.append((f"{'abc'[number % 3]}/{number}.png", file.getvalue()))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
    inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    program = torch.export.export(model, (inputs,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, tmp_path / "model.pt2")
    job = {
        "batch_size": 16,
        "workers": 1,
        "hook_params": {"model": f"{tmp_path}/model.pt2", "size": 8},
    }
    found = on_both_engines(write_tar(tmp_path / "in.tar", files), out, "embed.py", **job)
    np.testing.assert_allclose([e["embedding"] for e in found], model(inputs).detach(), atol=1e-5)
    kept = on_both_engines(out, tmp_path / "kept", "keep.py", hook_params="labels=[0,2]")
    assert kept == [example for example in found if example["label"] != [1]]
    assert manifest_of(tmp_path / "kept")["class_names"] == ["a", "b", "c"]
