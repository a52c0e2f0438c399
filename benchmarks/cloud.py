"""Epochs from a loopback S3 server that delays each request by 30 ms, and a loader's memory."""

from __future__ import annotations

import sys

from benchmarks.harness import Bench, Row, timed
from benchmarks.loaders import LITDATA, Contestant, convert
from benchmarks.slow_s3 import serving

_DELAY_SECONDS = 0.03
_KIND = "100kB"


def run(bench: Bench) -> list[Row]:
    return [*_from_s3(bench), _memory(bench)]


def _from_s3(bench: Bench) -> list[Row]:
    bucket, counts = bench.scratch / "bucket", {_KIND: bench.scaled(5000)}
    convert(bucket / "dataprep", _KIND, counts[_KIND])
    size = sum(path.stat().st_size for path in (bucket / "dataprep").rglob("*.recordio"))
    litdata = Contestant("litdata", bench.peer_python(*LITDATA), bucket / "litdata")
    litdata.run("write", counts)
    ours = Contestant("dataprep", sys.executable, bucket / "dataprep")
    fetched: list[int] = []
    with serving(bench.scratch, _DELAY_SECONDS) as server:

        def epoch(contestant: Contestant, **variables: str) -> float:
            url, environment = f"s3://bucket/{contestant.script}", server.environment | variables
            server.take_requests()
            remote = contestant._replace(folder=url, environment=environment)
            return remote.run("cloud", counts)[_KIND]

        def uncached() -> float:
            rate = epoch(ours)
            fetched.append(sum(request.size for request in server.requests))
            return rate

        rates = bench.medians(
            {
                "ours": uncached,
                "LitData": lambda: epoch(litdata, CACHE=str(bench.fresh("litdata-cache"))),
                "ours, caching": lambda: epoch(ours, CACHE=str(bench.fresh("cache"))),
                "ours, cached": lambda: epoch(ours, CACHE=str(bench.scratch / "cache")),
            }
        )
        if again := [one for one in server.requests if one.path.endswith(".recordio")]:
            raise RuntimeError(f"a cached epoch asked for {again[0].path}")
    first, unit = "first shuffled epoch of 100 kB records from S3", "records/s"
    second = "the next epoch with `cache_dir`: no request for a shard"
    return [
        Row(first, "LitData", rates["ours"], rates["LitData"], unit, "higher"),
        Row(
            f"{first}, with `cache_dir`",
            "LitData",
            rates["ours, caching"],
            rates["LitData"],
            unit,
            "higher",
        ),
        Row(
            f"{first}: fetched",
            "the shards' size",
            max(fetched) / 1e6,
            size / 1e6,
            "MB",
        ),
        Row(second, "the first", rates["ours, cached"], rates["ours, caching"], unit, "higher"),
    ]


def _memory(bench: Bench) -> Row:
    peaks = []
    for count in (bench.scaled(1_000_000), bench.scaled(100_000)):
        ours = Contestant("dataprep", sys.executable, folder := bench.fresh("memory"))
        convert(folder, "1kB", count)
        peaks.append(timed(ours.command("one_epoch", {"1kB": count})).peak_mb)
    return Row("an epoch of 1 million 1 kB records: memory", "a tenth of them", *peaks, "MB")
