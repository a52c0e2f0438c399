"""Plays random histories of edits, conversions, restores, pruning and kills against a model.

`python -m tests.histories FIRST COUNT` plays that many seeds. Each command runs in a process of its
own, with its tasks inline unless `--workers` follows, and a kill is a SIGKILL before some change
that it makes to the disk. After each command, every version that is kept and every reader that is
still open must give the model's records.
"""

import contextlib
import datetime
import functools
import gc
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
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dataprep
from dataprep import api
from dataprep.conversion.assembly import tidying
from dataprep.conversion.publishing import retention
from dataprep.history.trace import trace
from readers import DataprepError, open_reader
from tests.inline import start_inline
from tests.stored import manifest_of, parse, records_of
from tests.worlds import World, expected_after, records_in

STEPS = 12
DONE, REFUSED, KILLED = 0, 3, -signal.SIGKILL
MODES = ["convert", "overwrite", "restore", "restore", "prune", *["append", "update"] * 4]
OPEN_READERS = 3


class Command(NamedTuple):
    """One command. `what` is its sources, such as "AB", or the version to restore."""

    mode: str
    what: str | int
    keep_days: int | None
    allow_shrink: bool


def in_a_process(call, changes, day, has_workers):
    """Call a function on a day, and die before change number `changes`.

    Returns the exit code, and the kind and text of the error.
    """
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
        gc.disable()
        if not has_workers:
            api.start_engine = start_inline
        retention.now = lambda: f"{datetime.date(2030, 1, 1) + datetime.timedelta(day)}T00:00:00Z"
        tidying._FEWEST_NEIGHBOURS = 3  # Few histories would reach the real number.
        os.fsync = lambda _: None
        if changes >= 0:
            sys.addaudithook(count)
        call()
        code = DONE
    except BaseException as error:
        is_refusal = isinstance(error, DataprepError) and error.kind != "unexpected"
        text = f"{error.kind}: {error}" if is_refusal else traceback.format_exc()
        os.write(write, text.encode())
        code = REFUSED if is_refusal else 1
    finally:
        os._exit(code)


@functools.lru_cache(4096)
def identity(record):
    return tuple(parse(record)[key][0].decode() for key in ("name", "text", "tag"))


class History:
    """One seed's dataset and its model.

    versions: what each version holds, by its number.
    replaced: the day on which each old version was replaced.
    days: for each old version, the --keep-days that may apply. A kill leaves that open.
    """

    def __init__(self, seed, folder, has_workers):
        self.numbers = numbers = random.Random(seed)
        self.world, self.out, self.has_workers = World(folder, numbers), folder / "out", has_workers
        self.options = {
            "hook": folder / "code" / "hook.py",
            "on_error": "skip",
            "sync": False,
            "format": numbers.choice(["recordio", "tfrecord"]),
            "records_per_file": numbers.choice([None, None, 2, 5]),
            "random_access": numbers.random() < 0.25,
            "shuffle": numbers.random() < 0.15,
        }
        if numbers.random() < 0.4:
            key = "text" if self.world.has_rows else None
            self.options |= {"split": "train=0.6,val=0.4", "split_key": key}
        self.versions, self.replaced, self.days, self.pruned = {}, {}, {}, set()
        self.day, self.readers, self.sides, self.log, self.counts = 0, [], {}, [], Counter()

    def play(self):
        numbers, command, code = self.numbers, None, None
        for _ in range(STEPS):
            edits = [self.world.change() for _ in range(numbers.choice([0, 0, 1, 1, 2, 3]))]
            self.day += numbers.choice([0, 0, 1, 5])
            last, newest = command, len(self.versions)
            if command is None or numbers.random() < (0.4 if code == KILLED else 0.8):
                command = self._choose()
            most = 75 if isinstance(command.what, str) else 30
            changes = numbers.randrange(most) if numbers.random() < 0.4 else -1
            self.log += [*edits, f"day {self.day}: {command}, dying at {changes}"]
            is_repeat = command == last and code == DONE and not edits
            code = self._step(command, changes)
            if is_repeat and command.mode != "overwrite":
                assert len(self.versions) == newest, "a repeat made a version"

    def _choose(self):
        numbers = self.numbers
        mode, what = numbers.choice(MODES), numbers.choice(["A", "B", "AB", "AB"])
        if mode in ("restore", "prune") and (self.out / "manifest.json").exists():
            what = numbers.randint(1, len(self.versions))
        elif mode in ("restore", "prune"):
            mode = "update"
        return Command(mode, what, numbers.choice([None] * 7 + [0, 3, 30]), numbers.random() < 0.6)

    def _call(self, command):
        mode, what, keep_days, allow_shrink = command
        if mode == "restore":
            return functools.partial(dataprep.restore, self.out, what, keep_days=keep_days)
        if mode == "prune":
            return functools.partial(dataprep.versions, self.out, prune=True, keep_days=keep_days)
        options = self.options | {"keep_days": keep_days}
        if mode != "convert":
            options[mode] = True
        if mode == "update":
            options["allow_shrink"] = allow_shrink
        sources = [self.world.folder / source for source in what]
        return functools.partial(dataprep.convert, sources, self.out, **options)

    def _plan(self):
        """Return the plan of a commit that was begun, and so is certain to be finished."""
        path = self.out / "_staging" / "commit.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def _newest(self):
        if text := self._plan().get("manifest"):
            return json.loads(text)["number"]
        return manifest_of(self.out)["number"] if (self.out / "manifest.json").exists() else 0

    def _source_counts(self):
        text = self._plan().get("manifest") or (self.out / "manifest.json").read_text()
        return {one["origin"]["source_count"] for one in json.loads(text)["conversions"]}

    def _step(self, command, changes):
        before, was_pending = len(self.versions), bool(self._plan())
        held = expected = self.versions.get(before, {})
        if command.mode == "restore":
            expected = self.versions[command.what]
        elif command.mode != "prune":
            outcomes, is_text = self.world.outcomes(command.what), self.world.kind == "jsonl"
            expected = expected_after(command.mode, held, outcomes, is_text)
        may_be_unwell = command.mode == "update" and before and self.numbers.random() < 0.12
        with (
            self.world.unwell(command.what, held, self._source_counts())
            if may_be_unwell
            else contextlib.nullcontext() as kind
        ):
            code, error = in_a_process(self._call(command), changes, self.day, self.has_workers)
        self.log.append(f"  -> {code} {error}")
        self.counts[{DONE: "done", REFUSED: "refused", KILLED: "killed"}[code]] += 1
        self.counts[f"killed in {command.mode}"] += code == KILLED

        if (newest := self._newest()) != before:
            assert newest == before + 1 and code != REFUSED and not kind
            self._check_shrink(command, held, expected)
            self.versions[newest] = expected
            if before:
                self.replaced[before], self.days[before] = self.day, {7}
        elif code == DONE and not (command.mode == "convert" and was_pending):
            assert not kind and records_in(expected) == records_in(held)
            self.versions[newest] = expected
        elif code == REFUSED and kind:
            assert error.startswith(f"{kind}:")
            self.counts[f"unwell as {kind}"] += 1
        elif code == REFUSED:
            self._check_refusal(command, held, expected, error)
        is_settled = code == DONE and not was_pending
        if command.keep_days is not None:
            for days in self.days.values():
                days &= set() if is_settled else days
                days.add(command.keep_days)
        if (self.out / "manifest.json").exists():
            self._check_versions(is_settled)
            self._check_readers()
        if code == DONE:
            self._check_folder(command)
        return code

    def _check_refusal(self, command, held, expected, error):
        """Check that a refusal has its reason, since refusing everything would pass the model."""
        kind = error.partition(":")[0]
        self.counts[f"refused as {kind}"] += 1
        if "can't resume" in error:
            assert command.mode in ("convert", "append")
            shutil.rmtree(self.out / "_staging")
        elif "already exists" in error:
            assert command.mode == "convert" and self.versions
        elif kind == "pruned":
            assert self._may_be_pruned(command.what)
        elif kind == "source_shrinking":
            assert command.mode == "update" and not command.allow_shrink
            assert 2 * sum(expected.values()) <= sum(held.values()) > 0
        else:
            new = (n for key, n in expected.items() if command.mode != "append" or key not in held)
            assert not any(new)

    def _check_shrink(self, command, held, expected):
        if command.mode == "update" and not command.allow_shrink and expected.keys() <= held.keys():
            inputs = self.world.outcomes(command.what).keys()
            is_halved = 2 * sum(expected.values()) <= sum(held.values()) > 0
            assert not (is_halved and inputs <= held.keys()), "an update halved the dataset"

    def _may_be_pruned(self, number):
        is_old = number in self.days
        return number in self.pruned or (
            is_old and self.day >= self.replaced[number] + min(self.days[number])
        )

    def _check_versions(self, is_settled):
        kept = [one.number for one in dataprep.versions(self.out).versions]
        assert kept[-1] == len(self.versions) or (self._plan() and kept[-1] == self._newest() - 1)
        for number in range(1, kept[-1] + 1):
            if number not in kept:
                assert self._may_be_pruned(number), f"version {number} went too early"
                self.counts["pruned"] += number not in self.pruned
                self.pruned.add(number)
                continue
            if is_settled and number in self.days:
                assert self.day < self.replaced[number] + max(self.days[number])
            reader = open_reader(f"{self.out}@{number}", reader="dataset")
            assert self._read(reader) == records_in(self.versions[number]), number
            self.counts["versions read"] += 1

    def _check_readers(self):
        for reader in list(self.readers):
            (number,) = reader.versions
            try:
                assert self._read(reader) == records_in(self.versions[number]), number
                self.counts["read after a commit"] += number < len(self.versions)
            except DataprepError as error:
                assert error.kind == "pruned" and number in self.pruned
                self.readers.remove(reader)
        if self.numbers.random() < 0.4:
            self.readers = [*self.readers[1 - OPEN_READERS :], open_reader(self.out)]

    def _read(self, reader):
        found, splits = Counter(), reader.shard_splits()
        for task in reader.tasks():
            split = splits.get(task.shard_name)
            for name, text, tag in map(identity, reader.read_records(task)):
                assert self.sides.setdefault(name or text, split) == split
                found[name, text, tag] += 1
        return found

    def _check_folder(self, command):
        """Check the newest version without our reader, and that no file is left without a use."""
        records = list(map(identity, records_of(self.out)))
        assert Counter(records) == records_in(self.versions[len(self.versions)])
        needed = {"manifest.json", *open_reader(self.out).manifest.files()}
        newest = set(open_reader(self.out).manifest.kept_paths().values())
        for number in set(self.days) - self.pruned:
            kept = open_reader(f"{self.out}@{number}").manifest.kept_paths().values()
            needed |= {f"_versions/{number:05}.json", retention.LOG, *set(kept) - newest}
        files = {str(p.relative_to(self.out)) for p in self.out.rglob("*") if p.is_file()}
        if isinstance(command.what, int):  # An unfinished conversion's work may be there.
            files = {name for name in files if not name.startswith("_staging/")}
        assert files == needed, files ^ needed
        if records and not self.world.has_rows:
            number = self.numbers.randrange(len(records))
            found = trace(open_reader(self.out), number).inputs
            assert found and all(one.name.endswith(records[number][0]) for one in found)


def import_what_commands_use():
    """Run a command of each kind here, since an import costs a forked one more than its work."""
    for seed in range(8):
        with tempfile.TemporaryDirectory() as folder:
            history, modules = History(seed, Path(folder), False), Path(folder, "modules")

            def run(history=history, modules=modules):
                for mode in ("update", "append", "update"):
                    with contextlib.suppress(DataprepError):
                        history._call(Command(mode, "AB", None, True))()
                    for _ in range(3):
                        history.world.change()
                modules.write_text("\n".join(sys.modules))

            code, error = in_a_process(run, -1, 0, False)
            assert code == DONE, error
            for name in modules.read_text().split():
                with contextlib.suppress(ImportError):
                    __import__(name)
    gc.freeze()


def submit_inline(_, function, /, *arguments, **options):
    """Stand in for a thread pool, which costs time and would make a kill's place vary."""
    future = Future()
    try:
        future.set_result(function(*arguments, **options))
    except Exception as error:
        future.set_exception(error)
    return future


def main(first, count, has_workers):
    logging.disable()
    if not has_workers:
        ThreadPoolExecutor.submit = submit_inline
    counts = Counter()
    if count > 1:
        import_what_commands_use()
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
