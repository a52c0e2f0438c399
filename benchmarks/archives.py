"""Tars -> shards: JPEGs, tiny text files, and a hook that decodes images."""

from __future__ import annotations

import dataclasses
import io
import itertools
import random
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image

import readers
from benchmarks import content
from benchmarks.harness import Bench, Row, dataprep, timed
from benchmarks.loaders import LITDATA
from readers.examples import decode_numpy

CONTESTANTS = Path(__file__).with_name("contestants")
DICT_HOOK = CONTESTANTS / "dict_hook.py"
PNG_HOOK = CONTESTANTS / "png_hook.py"


def write_tar(path: Path, contents: Iterable[bytes]) -> int:
    """Write one file for each content, and give the checksum of all names and bytes."""
    checksum = 0
    with open(path, "wb") as tar:
        for number, data in enumerate(contents):
            entry = tarfile.TarInfo(f"set/{number % 10}/{number:08}.bin")
            entry.size = len(data)
            tar.write(entry.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512))
            checksum += zlib.crc32(entry.name.encode() + data)
        tar.write(bytes(1024))
    return checksum


def random_tar(path: Path, files: int, size: int) -> int:
    numbers = random.Random(0)
    return write_tar(path, (numbers.randbytes(size) for _ in range(files)))


def jpeg_tar(path: Path, files: int) -> int:
    """Write JPEGs of 100 kB on average. A pool of them comes round, each with its own comment."""
    pool = itertools.cycle(content.jpegs(min(files, 300)))
    numbered = enumerate(itertools.islice(pool, files))
    return write_tar(
        path, (jpeg[:-2] + b"\xff\xfe\0\x0a%08d" % n + jpeg[-2:] for n, jpeg in numbered)
    )


def text_tar(path: Path, files: int) -> int:
    """Write files of prose, of 100 characters on average."""
    return write_tar(path, map(str.encode, itertools.islice(content.documents(50, 150), files)))


def checksum_of(dataset: Path) -> int:
    """`write_tar`'s checksum, from the Examples that the dict hook made."""
    reader = readers.open_reader(dataset)
    schema = {"name": readers.Feature("bytes"), "data": readers.Feature("bytes")}
    checksum = 0
    for task in reader.tasks():
        for batch in reader.read_batches(task):
            columns = decode_numpy(batch, schema)
            checksum += sum(map(zlib.crc32, columns["name"] + columns["data"]))
    return checksum


def converting(
    bench: Bench, tar: Path, checksum: int, *options: object, hook: Path = DICT_HOOK
) -> Callable[[], float]:
    def measure() -> float:
        out = bench.fresh("out")
        run = timed(dataprep("convert", tar, out, "--hook", hook, "--workers", 2, *options))
        if hook == DICT_HOOK and checksum_of(out) != checksum:
            raise RuntimeError("dataprep's records differ from the tar's")
        return run.seconds

    return measure


def _peer(
    bench: Bench, python: str, script: str, tar: Path, checksum: int, *options: str
) -> Callable[[], float]:
    def measure() -> float:
        out = bench.fresh("out")
        seconds = timed([python, CONTESTANTS / script, "write", tar, out, *options]).seconds
        if (
            int(timed([python, CONTESTANTS / script, "check", tar, out]).stdout.split()[-1])
            != checksum
        ):
            raise RuntimeError(f"{script}'s records differ from the tar's")
        return seconds

    return measure


def _large_files(bench: Bench) -> list[Row]:
    tar = bench.scratch / "large.tar"
    checksum = jpeg_tar(tar, bench.scaled(20_000))
    webdataset = bench.peer_python("webdataset", "webdataset", "numpy")
    litdata = bench.peer_python(*LITDATA)
    # The first rounds are slowed by cold memory.
    times = dataclasses.replace(bench, repeats=2 * bench.repeats - 1).medians(
        {
            "ours": converting(bench, tar, checksum, "--no-sync"),
            "floor": _peer(bench, sys.executable, "floor.py", tar, checksum),
            "ours, synced": converting(bench, tar, checksum),
            "floor, synced": _peer(bench, sys.executable, "floor.py", tar, checksum, "sync"),
            "WebDataset": _peer(bench, webdataset, "webdataset_writer.py", tar, checksum),
            "LitData": _peer(bench, litdata, "litdata_optimize.py", tar, checksum),
        }
    )
    tar.unlink()
    unsynced, synced = (f"2 GB tar of 100 kB JPEGs, {how}" for how in ("`--no-sync`", "synced"))
    return [
        Row(unsynced, "read + CRC + write floor", times["ours"], times["floor"]),
        Row(unsynced, "WebDataset `ShardWriter`", times["ours"], times["WebDataset"]),
        Row(unsynced, "LitData `optimize`", times["ours"], times["LitData"]),
        Row(
            synced,
            "the floor, synced",
            times["ours, synced"],
            times["floor, synced"],
        ),
        Row(synced, "the floor, not synced", times["ours, synced"], times["floor"]),
        Row(synced, "WebDataset, not synced", times["ours, synced"], times["WebDataset"]),
        Row(synced, "LitData, not synced", times["ours, synced"], times["LitData"]),
    ]


def _tiny_files(bench: Bench) -> Row:
    tar = bench.scratch / "tiny.tar"
    checksum = text_tar(tar, bench.scaled(1_000_000))
    listing = [
        sys.executable,
        "-c",
        "import sys, tarfile; tarfile.open(sys.argv[1]).getnames()",
        tar,
    ]
    times = bench.medians(
        {"ours": converting(bench, tar, checksum), "tarfile": lambda: timed(listing).seconds}
    )
    tar.unlink()
    return Row("1 million tiny text files", "listing them with `tarfile`", *times.values())


def random_png(numbers: np.random.Generator) -> bytes:
    coarse = Image.fromarray(numbers.integers(0, 256, (8, 8, 3), np.uint8))
    coarse.resize((64, 64), Image.Resampling.BICUBIC).save(
        file := io.BytesIO(), "PNG", compress_level=1
    )
    return file.getvalue()


def _images(bench: Bench) -> list[Row]:
    tar, numbers = bench.scratch / "images.tar", np.random.default_rng(0)
    distinct = [random_png(numbers) for _ in range(1000)]
    write_tar(tar, (distinct[i % 1000] for i in range(bench.scaled(60_000))))
    times = bench.medians(
        {
            "ours": converting(bench, tar, 0, "--no-sync", hook=PNG_HOOK),
            "ours, synced": converting(bench, tar, 0, hook=PNG_HOOK),
            "hook": lambda: float(timed([sys.executable, PNG_HOOK, tar]).stdout) / 2,
        }
    )
    work, peer = "60,000 PNGs, decoded and resized", "the hook alone, divided by 2"
    return [
        Row(f"{work}, `--no-sync`", peer, times["ours"], times["hook"]),
        Row(f"{work}, synced", peer, times["ours, synced"], times["hook"]),
    ]


def run(bench: Bench) -> list[Row]:
    return [*_large_files(bench), _tiny_files(bench), *_images(bench)]
