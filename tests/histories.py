"""Plays random histories of edits, conversions and kills against a plain model of the records.

`python -m tests.histories FIRST COUNT` plays that many seeds. Each command runs in a process of its
own, with its tasks inline unless `--workers` follows, and a kill is a SIGKILL before some change
that it makes to the disk.
"""

import json
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import dataprep
from dataprep import api
from dataprep.conversion.stages import shuffling  # noqa: F401
from dataprep.history import file_matching, row_matching, rows  # noqa: F401  Imported before forks.
from dataprep.history.trace import trace
from readers import DataprepError, open_reader
from readers.tables import parquet  # noqa: F401
from readers.tables.text import jsonl  # noqa: F401
from tests.archives import write_tar
from tests.inline import start_inline
from tests.stored import examples_of, manifest_of

STEPS = 12
HOOK = """
import os, pathlib
import sibling

TAG = f"{VERSION} {sibling.VERSION} " + (pathlib.Path(__file__).parent / "labels.json").read_text()

def records(name, text):
    if text.startswith("bad") and os.path.exists(OUTAGE):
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
DONE, REFUSED, KILLED = 0, 3, -signal.SIGKILL


class World:
    """Two sources, A and B, of two units each, and a hook with a sibling and a data file.

    units: for each unit's path, its inputs as (name, text). No text comes twice.
    """

    def __init__(self, folder, numbers):
        self.folder, self.numbers, self._count = folder, numbers, 0
        self.kind = numbers.choice(["folder", "tar", "tar", "jsonl", "parquet"])
        self.has_rows = self.kind in ("jsonl", "parquet")
        self.versions = dict.fromkeys(("hook.py", "sibling.py", "labels.json"), 0)
        self.units, self._settled = {}, {}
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
        """Change a table. None both moves and grows, which is new content to an append."""
        inputs = self.units[path]
        if what == "add" and self._settled.setdefault(path, what) == what:
            self._save(path, [*inputs, self._new()])
        elif what == "edit":
            self._save(path, [self._new() for _ in inputs])
        elif what == "move" and self._settled.get(path, what) == what:
            self._settled[self._add_unit(path.parent.name, inputs)] = what
            self._remove_unit(path)
        elif what == "delete":
            self._remove_unit(path)

    def _remove_unit(self, path):
        if sum(other.parent == path.parent for other in self.units) > 1 and path.is_file():
            del self.units[path]
            path.unlink()

    def outcomes(self, sources):
        """Each input of the sources with its records, or None if the hook fails on it."""
        tag, is_down = " ".join(map(str, self.versions.values())), (self.folder / "outage").exists()
        return {
            (name, text, tag): None
            if is_down and text.startswith("bad")
            else {"drop": 0, "twin": 2}.get(text[:4], 1)
            for path, inputs in self.units.items()
            if path.relative_to(self.folder).parts[0] in sources
            for name, text in inputs
        }


def expected_after(mode, held, outcomes):
    """Model a dataset as the inputs that it holds, each with its number of records."""
    if mode == "append" and held is not None:
        had = {key[:2] for key in held}
        # Only when it has no new input does an append give old ones to another hook.
        outcomes = {k: n for k, n in outcomes.items() if k[:2] not in had} or outcomes
        return {k: n for k, n in outcomes.items() if n is not None} | held
    return {key: count for key, count in outcomes.items() if count is not None}


def in_a_process(arguments, options, changes, has_workers):
    """Convert, and die before change number `changes`. Gives the exit code and the error."""
    read, write = os.pipe()
    if child := os.fork():
        os.close(write)
        with open(read) as pipe:
            error = pipe.read()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), error

    def count(event, details):
        nonlocal changes
        is_write = event == "open" and details[2] & os.O_CREAT
        is_change = is_write or event in ("os.link", "os.remove", "os.rename", "os.rmdir")
        if is_change and (changes := changes - 1) == -1:
            os.kill(os.getpid(), signal.SIGKILL)

    code = 1
    try:
        if not has_workers:
            api.start_engine = start_inline
        sys.addaudithook(count)
        dataprep.convert(*arguments, **options)
        code = DONE
    except BaseException as error:
        is_refusal = isinstance(error, DataprepError) and error.kind != "unexpected"
        os.write(write, (str(error) if is_refusal else traceback.format_exc()).encode())
        code = REFUSED if is_refusal else 1
    finally:
        os._exit(code)


class History:
    def __init__(self, seed, folder, has_workers):
        self.numbers = numbers = random.Random(seed)
        self.world, self.out, self.has_workers = World(folder, numbers), folder / "out", has_workers
        self.options = {
            "hook": folder / "code" / "hook.py",
            "on_error": "skip",
            "sync": False,
            "format": numbers.choice(["recordio", "tfrecord"]),
            "records_per_file": numbers.choice([None, 2, 5]),
            "shuffle": numbers.random() < 0.15,
        }
        if numbers.random() < 0.4:
            key = "text" if self.world.has_rows else None
            self.options |= {"split": "train=0.6,val=0.4", "split_key": key}
        self.held, self.sides, self.log, self.counts = None, {}, [], Counter()

    def play(self):
        numbers, command = self.numbers, None
        for _ in range(STEPS):
            for _ in range(numbers.choice([0, 0, 1, 1, 2, 3])):
                self.log.append(self.world.change())
            if command is None or numbers.random() < 0.4:
                mode = numbers.choice(["convert", "overwrite"] + ["append", "update"] * 3)
                command = mode, numbers.choice(["A", "B", "AB"])
            changes = numbers.randrange(70) if numbers.random() < 0.45 else -1
            self.log.append(f"{command}, dying at {changes}")
            if self._step(*command, changes) != KILLED and numbers.random() < 0.7:
                command = None

    def _commit(self):
        """Return what tells one commit from another, once it is certain to be finished."""
        plan = self.out / "_staging" / "commit.json"
        if plan.exists():
            entry = json.loads(plan.read_text())["summary"]
        elif (self.out / "manifest.json").exists():
            entry = manifest_of(self.out)["conversions"][-1]
        else:
            return None
        return entry["id"], entry["ledger_crc32"]

    def _step(self, mode, sources, changes):
        before, shown, outcomes = self._commit(), self._records(), self.world.outcomes(sources)
        arguments = [self.world.folder / source for source in sources], self.out
        options = self.options | ({} if mode == "convert" else {mode: True})
        code, error = in_a_process(arguments, options, changes, self.has_workers)
        self.log.append(f"  -> {code} {error}")
        self.counts[{DONE: "done", REFUSED: "refused", KILLED: "killed"}[code]] += 1
        earlier = self.held
        if code == DONE or (code == KILLED and self._commit() != before):
            self.held = expected_after(mode, self.held, outcomes)
        if code == DONE and mode == "convert" and self._commit() == before:
            # It only finished a commit, so what that rejected in an outage stays rejected.
            self.held = {k: n for k, n in self.held.items() if k in earlier or k[1][:3] != "bad"}
        if code == REFUSED:
            self._check_refusal(mode, outcomes, error)
        allowed = [self._model(self.held)]
        if (self.out / "_staging" / "commit.json").exists():
            allowed += [shown, self._model(earlier)]
        assert self._records() in allowed, (self._records(), allowed)
        if code == DONE:
            assert not list((self.out / "_staging").glob("*"))
            self._check_trace()
        return code

    def _check_refusal(self, mode, outcomes, error):
        """Refusing everything would pass the model too."""
        if "can't resume" in error:
            assert mode in ("convert", "append")
            shutil.rmtree(self.out / "_staging")
        elif "already exists" in error:
            assert mode == "convert" and self.held is not None
        else:
            new = expected_after(mode, self.held, outcomes).items()
            assert not any(
                count for key, count in new if mode != "append" or key not in (self.held or ())
            )

    def _model(self, held):
        return held if held is None else +Counter(held)

    def _records(self):
        if not (self.out / "manifest.json").exists():
            return None
        found = Counter()
        for split in manifest_of(self.out)["splits"] or [None]:
            for record in examples_of(self.out, split):
                name, text, tag = (record[key][0].decode() for key in ("name", "text", "tag"))
                assert self.sides.setdefault(name or text, split) == split
                found[name, text, tag] += 1
        return found

    def _check_trace(self):
        if (records := examples_of(self.out)) and not self.world.has_rows:
            number = self.numbers.randrange(len(records))
            found = trace(open_reader(self.out), number).inputs
            assert found and all(
                one.name.endswith(records[number]["name"][0].decode()) for one in found
            )


def main(first, count, has_workers):
    logging.disable()
    counts = Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            history = History(seed, Path(folder), has_workers)
            try:
                history.play()
            except Exception:
                counts["failed histories"] += 1
                print(
                    f"Seed {seed}, {history.world.kind}, {history.options}", *history.log, sep="\n"
                )
                traceback.print_exc(file=sys.stdout)
            counts += history.counts
            sys.stdout.flush()
    print(json.dumps({"histories": count, **counts}))
    return counts["failed histories"] > 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), "--workers" in sys.argv))
