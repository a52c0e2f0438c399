"""No command deletes or changes a user's file, whatever it is called and wherever it lies.

Each history runs commands on one output, and between them plants files and links in and around it,
under names like ours. A command may refuse. Afterwards everything planted must be as it was.
"""

import contextlib
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import dataprep
from dataprep.options import ConvertOptions
from jobs.cli import main
from readers import DataprepError
from readers.io.cache import Cache, Key
from tests.inline import inline  # noqa: F401
from trainer.outputs import Predicted, open_destination
from trainer.store import run_folder, transfer
from trainer.store.checkpoints import CheckpointStore

HEX = "0123456789abcdef"
NAMES = ["notes.txt", ".notes", "_notes", "sub/notes.txt", "lost+found/file"]
LOOKALIKES = {
    "dataset": [
        *("manifest.json", "rejected.jsonl", "data/data-00003.recordio", "index/data-00001"),
        *("data", "_ledger/00001-0", "_staging", "_staging/lock", "_staging/job.json"),
        *(f"_staging/{HEX}/notes.txt", "_staging/.notes.tmp", "data-1.recordio"),
        *("_versions", "_versions/00001.json", "_versions/00002.json", "_versions/log.json"),
    ],
    "export": [
        *("part-00007.parquet", "2023/part-00000.parquet", "part-00001.jsonl", "_SUCCESS", "val"),
        *(f".out.draft-{HEX}/notes.txt", f".out.exporting-{HEX}/notes.txt"),
    ],
    "file": [f".out.parquet.draft-{HEX}/notes.txt", f".out.parquet.draft-{HEX}", "out.html"],
    "run": [
        *("model.json", "model.keras", "history.json", "history.png", "stats.json"),
        *("saved_model/saved_model.pb", "assets/notes.txt", "checkpoints", ".partial/notes.txt"),
        *(".removed/notes.txt", "step-000000001/notes.txt", "step-000000003/checkpoint.json"),
        *("step-000000002", f".training.draft-{HEX}/notes.txt"),
    ],
    "cache": ["v1/runs/run-1/model.bin", "v1/draft", "draft", "usage", "runs/run-1/0-10"],
    "spark": ["part-00000.parquet", "part-notes.txt", "k=1/part-00000.csv", "k=1", "_temporary/a"],
}


class World:
    """A folder with an output in it, and what the user has put there."""

    def __init__(self, root, seed):
        self.root, self.out, self.random = root / "around", root / "around/out", random.Random(seed)
        self.home, self.source, self.planted, self.step = root / "home", root / "in.csv", {}, 0
        self.root.mkdir(parents=True)
        self.home.mkdir()

    def plant(self, names):
        """Add a file or a link to any folder, or move a folder away and leave a link to it."""
        folders = sorted(Path(folder) for folder, _, _ in os.walk(self.root))
        # All that lies in an unfinished job's own folder is that job's.
        folders = [
            f
            for f in folders
            if not any(p.with_name("job.json").exists() for p in (f, *f.parents[:-1]))
        ]
        folder = self.random.choice([*folders, self.root, self.out, self.out])
        path = folder / self.random.choice(names * 2 + NAMES)
        away = self.home / f"{len(self.planted)}"
        kind = self.random.choice(["file"] * 3 + ["file link", "folder link", "moved folder"])
        if kind == "moved folder" and self.out in folder.parents:
            if not any(folder in one.parents for one in self.planted):
                folder.rename(away)
                folder.symlink_to(away)
                self.note(folder, *away.rglob("*"))
            return
        if os.path.lexists(path) or any(p.is_symlink() or p.is_file() for p in path.parents):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "folder link":
            away.mkdir()
            for name in ("data-00000.recordio", "part-00000.parquet", "lock"):
                (away / name).write_text("mine")
        else:
            (away if kind == "file link" else path).write_text("mine")
        if "link" in kind:
            path.symlink_to(away)
        self.note(path, *self.home.rglob("*"))

    def note(self, *paths):
        self.planted |= {path: state_of(path) for path in paths}

    def run(self, command):
        """Run a command, check all that was planted, and tell whether the command was done."""
        self.step += 1
        rows = range(self.step * 10, self.step * 10 + self.random.randint(4, 9))
        self.source.write_text("id\n" + "".join(f"{row}\n" for row in rows))
        home, done = set(self.home.rglob("*")), False
        with contextlib.suppress(DataprepError, NotADirectoryError, FileExistsError):
            command(self)
            done = True
        assert {path: state_of(path) for path in self.planted} == self.planted
        assert set(self.home.rglob("*")) == home
        return done

    def dataset(self):
        split = self.random.choice([None, "train=0.5,val=0.5"])
        data = self.source.with_name(f"{self.step}")
        dataprep.convert(self.source, data, split=split, split_key=split and "id", sync=False)
        return data


def state_of(path):
    if path.is_symlink():
        return os.readlink(path)
    return path.read_bytes() if path.is_file() else path.is_dir()


def convert(world):
    modes = world.random.choice(["overwrite", "overwrite", "update", "append", "overwrite flat"])
    options = dict.fromkeys(modes.split(), True) | {"sync": False, "records_per_file": 3}
    dataprep.convert(world.source, world.out, keep_days=world.random.choice([None, 0]), **options)


def restore(world):
    dataprep.restore(world.out, 1, keep_days=world.random.choice([None, 0]))


def export_folder(world):
    format = world.random.choice(["parquet", "jsonl"])
    dataprep.export(world.dataset(), world.out, format=format, overwrite=True, workers=1)


def export_file(world):
    dataprep.export(world.source, world.root / "out.parquet", overwrite=True, workers=1)


def predict(world):
    with open_destination(world.root / "out.parquet", overwrite=True) as destination:
        destination.write_part(0, [Predicted(np.ones(2))])
        destination.commit([0])


def report(world):
    arguments = ["report", str(world.source), "--output", str(world.root / "out.html")]
    if CliRunner().invoke(main, arguments).exit_code:
        raise DataprepError("refused")


def save_run(world):
    """Write what a training run does, through the same code, without TensorFlow."""
    store = CheckpointStore(world.out, keep=1)
    with store.locked():
        with contextlib.suppress(DataprepError):  # A run would stop here. Going on is harder.
            store.latest()
        run_folder.claim_run_folder(store.output)
        for name in ("model.json", "stats.json", "history.json", "history.png"):
            (world.out / name).write_text("ours")
        store.save(world.step, {}, lambda folder: (folder / "weights").write_text("ours"))
        with transfer.local_draft(store.output) as (draft, folder):
            (folder / "saved_model/assets").mkdir(parents=True)
            for name in ("model.keras", "saved_model/saved_model.pb", "saved_model/assets/words"):
                (folder / name).write_text("ours")
            run_folder.publish_models(store, draft, folder, served=world.random.random() < 0.7)


def fill_cache(world):
    cache = Cache(world.out, 250)
    for number in range(3):
        cache.put(Key(f"s3://b/{world.step}-{number}", "1", f"{world.step}"), bytes(100))


def write_part_files(world):
    from dataprep.spark.formats.folders import Folders, as_part_files

    folders, mode = Folders(["k"]), world.random.choice(["overwrite", "overwrite", "append"])
    options = ConvertOptions.parse(format="tfrecord", **{mode: True})
    is_dynamic = world.random.random() < 0.5
    with as_part_files(str(world.out), options, folders, is_dynamic=is_dynamic) as hidden:
        sides = ",".join(f"{folders.split_of(f'k={key}')}=0.5" for key in (1, world.step + 1))
        dataprep.convert(
            world.source, hidden, format="tfrecord", split=sides, split_key="id", sync=False
        )


COMMANDS = {
    "dataset": [convert, convert, convert, restore],
    "export": [export_folder],
    "file": [export_file, predict, report],
    "run": [save_run],
    "cache": [fill_cache],
    "spark": [write_part_files],
}


@pytest.mark.parametrize("kind", COMMANDS)
def test_planted_files_survive_every_command(tmp_path, kind):
    outcomes = Counter()
    for seed in range(int(os.environ.get("PLANTED_HISTORIES", 20))):
        world = World(tmp_path / str(seed), f"{kind} {seed}")
        for _ in range(4):
            if world.step or seed % 4 == 0:
                world.plant(LOOKALIKES[kind])
            done = world.run(world.random.choice(COMMANDS[kind]))
            outcomes[done and bool(world.planted)] += 1
        shutil.rmtree(tmp_path / str(seed))
    assert outcomes[True] > outcomes.total() / 8, "refusing everything must not pass"


def test_a_report_replaces_only_a_report(tmp_path):
    world = World(tmp_path, 0)
    assert world.run(report) and world.run(report)
    (world.root / "out.html").write_text("<title>My report</title>")
    world.note(world.root / "out.html")
    assert not world.run(report)


@pytest.mark.parametrize("mode", ["overwrite", "update", "append"])
def test_a_dataset_whose_shards_are_linked_is_refused(tmp_path, mode):
    world = World(tmp_path, 0)
    assert world.run(lambda _: dataprep.convert(world.source, world.out))
    (world.out / "data").rename(world.home / "data")
    (world.out / "data").symlink_to(world.home / "data")
    world.note(*world.home.rglob("*"))
    assert not world.run(lambda _: dataprep.convert(world.source, world.out, **{mode: True}))


@pytest.mark.slow
def test_planted_files_survive_real_training(tmp_path):
    import trainer
    from tests.trainer.runs import REGRESSION, write_shards

    world, data = World(tmp_path, 0), write_shards(tmp_path / "shards")
    options = {"model": REGRESSION, "data": data, "output": world.out, "keep_checkpoint_max": 1}
    world.out.mkdir()
    (world.out / "history.json").write_text("mine")
    with pytest.raises(DataprepError, match=r"history\.json is in the way"):
        trainer.train(**options)
    (world.out / "history.json").rename(world.root / "history.json")
    trainer.train(**options)
    (first,) = (world.out / "checkpoints").iterdir()
    for folder in [Path(folder) for folder, _, _ in os.walk(world.root)]:
        (folder / "notes.txt").write_text("mine")
        (folder / "link").symlink_to(data)
        world.note(folder / "notes.txt", folder / "link", *data.iterdir())
    assert world.run(lambda _: trainer.train(**options, epochs=2))
    assert sorted(os.listdir(first)) == ["link", "notes.txt"]
    assert (world.out / "saved_model/saved_model.pb").is_file()
