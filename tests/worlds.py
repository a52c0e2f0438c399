"""Sources and a hook that change at random, and a plain model of what a dataset of them holds."""

import contextlib
import json
import os
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from tests.archives import write_tar

HOOK = """
import os, pathlib
import sibling

TAG = f"{VERSION} {sibling.VERSION} " + (pathlib.Path(__file__).parent / "labels.json").read_text()

def is_down():
    try:  # As with a real service, dataprep can't see what this depends on.
        return bool(os.statvfs(OUTAGE))
    except FileNotFoundError:
        return False

def records(name, text):
    if text.startswith("bad") and is_down():
        raise ValueError("the service is down")
    return [{"name": name, "text": text, "tag": TAG}] * {"drop": 0, "twin": 2}.get(text[:4], 1)
"""
FOR_FILES = """
def prepare_data(file, name):
    return records("/".join(name.split("/")[-2:]), file.read().decode())
"""
FOR_ROWS = """
def prepare_data(row):
    return records("", row["text"])
"""


class World:
    """Two sources, A and B, of two units each, and a hook with a sibling and a data file.

    units: for each unit's path, its inputs as (name, text). No text comes twice.
    """

    def __init__(self, folder, numbers):
        self.folder, self.numbers, self._count = folder, numbers, 0
        self.kind = numbers.choice(["folder", "tar", "tar", "jsonl", "jsonl", "parquet"])
        self.has_rows = self.kind in ("jsonl", "parquet")
        self.versions = dict.fromkeys(("hook.py", "sibling.py", "labels.json"), 0)
        self.units = {}
        for source in "AABB":
            self._add_unit(source)
        (folder / "code").mkdir()
        (folder / "outage").touch()  # The hook fails on some inputs until this ends.
        for name in self.versions:
            self._write_code(name)

    def _new(self):
        self._count += 1
        text = f"{self.numbers.choice(['good'] * 5 + ['bad', 'drop', 'twin'])} {self._count:04}"
        return "" if self.has_rows else f"{self.numbers.choice('xy')}/{self._count}.bin", text

    def _add_unit(self, source, inputs=None):
        self._count += 1
        suffix = "" if self.kind == "folder" else f"/{self._count}.{self.kind}"
        path = self.folder / f"{source}{suffix}"
        inputs = inputs or [self._new() for _ in range(self.numbers.randint(1, 4))]
        self._save(path, self.units.get(path, []) + inputs)
        return path

    def _save(self, path, inputs):
        old, self.units[path] = self.units.get(path, []), inputs
        path.parent.mkdir(exist_ok=True)
        if self.kind == "folder":
            for name, _ in set(old) - set(inputs):
                (path / name).unlink()
            for name, text in set(inputs) - set(old):
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                (path / name).write_text(text)
        elif self.kind == "tar":
            write_tar(path, [(name, text.encode()) for name, text in inputs])
        elif self.kind == "parquet":
            pq.write_table(pa.table({"text": [text for _, text in inputs]}), path, 2)
        else:
            path.write_text("".join(json.dumps({"text": text}) + "\n" for _, text in inputs))

    def _write_code(self, name):
        text = version = str(self.versions[name])
        if name != "labels.json":
            text = f"VERSION = {version}\nOUTAGE = {str(self.folder / 'outage')!r}\n"
        body = HOOK + (FOR_ROWS if self.has_rows else FOR_FILES)
        (self.folder / "code" / name).write_text(text + body * (name == "hook.py"))

    def change(self):
        """One thing that people do between runs."""
        numbers = self.numbers
        what = numbers.choice(
            ["add", "edit", "touch", "move", "delete"] * 2 + ["new unit", "code", "code", "outage"]
        )
        path = numbers.choice(sorted(self.units))
        if what == "code":
            self.versions[name := numbers.choice(sorted(self.versions))] = numbers.randrange(3)
            self._write_code(name)
        elif what == "outage":
            (self.folder / "outage").unlink(missing_ok=True)
        elif what == "new unit":
            self._add_unit(numbers.choice("AB"))
        elif what == "touch":
            os.utime(path / self.units[path][0][0] if self.kind == "folder" else path)
        elif self.has_rows:
            self._change_table(what, path)
        else:
            self._change_files(what, path)
        return f"{what} {path.name}"

    def _change_files(self, what, path):
        inputs = list(self.units[path])
        name, text = inputs[at := self.numbers.randrange(len(inputs))]
        file = path / name if self.kind == "folder" else path
        before = file.stat()
        if what == "add":
            inputs.insert(at, self._new())
        elif what == "edit":
            inputs[at] = name, self._new()[1]
        elif what == "move":
            inputs[at] = self._new()[0], text
        elif len(inputs) > 1:
            del inputs[at]
        else:
            return self._remove_unit(path)
        self._save(path, inputs)
        if what == "edit":  # As cp -p does.
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return None

    def _change_table(self, what, path):
        inputs = self.units[path]
        if what == "add":
            self._save(path, [*inputs, self._new()])
        elif what == "edit":
            self._save(path, [self._new() for _ in inputs])
        elif what == "move":  # As a log is rotated: it may have grown, and its name may be reused.
            self._add_unit(path.parent.name, inputs + [self._new()] * self.numbers.randrange(2))
            self._save(path, [self._new()])
            if self.numbers.randrange(2):
                self._remove_unit(path)
        else:
            self._remove_unit(path)

    def _remove_unit(self, path):
        if sum(other.parent == path.parent for other in self.units) > 1 and path.is_file():
            del self.units[path]
            path.unlink()

    @contextlib.contextmanager
    def unwell(self, sources, held, earlier_counts):
        """Harm the sources for the block. Yield the `kind` with which an update must refuse.

        A file's name begins with its folder's once there are two folders, which makes it another
        input. `earlier_counts` are the numbers of sources that the dataset's conversions had.
        """
        source, outage = self.folder / self.numbers.choice(sources), self.folder / "outage"
        was_fine = [key for key in self.outcomes(sources) if key in held and key[2][:3] == "bad"]
        if self.kind == "folder" and earlier_counts != {len(sources)}:
            was_fine = []
        if was_fine and len({key[3] for key in held}) == 1 and not outage.exists():
            outage.touch()
            (self.folder / "code" / "labels.json").write_text("new, so that all is redone")
            yield "refused"
            outage.unlink()
            self._write_code("labels.json")
        elif self.numbers.randrange(2):
            (source / "_temporary" / "0").mkdir(parents=True)
            (source / "_temporary" / "0" / "part").write_text("half")
            yield "source_unfinished"
            shutil.rmtree(source / "_temporary")
        else:
            away = source.rename(self.folder / "unmounted")
            yield "source_missing"
            away.rename(source)

    def outcomes(self, sources):
        """Return each input's number of records, or None if the hook fails on it.

        An input is (its table file's rows, its name, its text, the hook's tag).
        """
        tag, is_down = " ".join(map(str, self.versions.values())), (self.folder / "outage").exists()
        return {
            (tuple(inputs) if self.has_rows else (), name, text, tag): None
            if is_down and text.startswith("bad")
            else {"drop": 0, "twin": 2}.get(text[:4], 1)
            for path, inputs in self.units.items()
            if path.relative_to(self.folder).parts[0] in sources
            for name, text in inputs
        }


def expected_after(mode, held, outcomes, is_text):
    """Model a command. A dataset is the inputs that it holds, each with its number of records."""
    made = {key: count for key, count in outcomes.items() if count is not None}
    if mode != "append":
        return made
    tables = {key[0] for key in outcomes}
    grown = {table[:end] for table in tables for end in range(1, len(table)) if is_text}
    staying = {key: count for key, count in held.items() if key[0] not in grown}
    had = {key[:3] for key in staying}
    return staying | {key: count for key, count in made.items() if key[:3] not in had}


def records_in(held):
    """Count the records that a dataset of the model has, by their (name, text, tag)."""
    records = Counter()
    for key, count in held.items():
        records[key[1:]] += count
    return +records
