import json
import threading

import pytest

import dataprep
from dataprep.conversion.publishing import locking
from readers import DataprepError, open_reader
from readers.io import storage
from tests.archives import sorted_files, write_tar
from tests.faults import stored_files
from tests.stored import read_all, records_of, tree

pytestmark = pytest.mark.slow


def test_from_s3_to_s3(s3, tmp_path, out):
    for number, mode in enumerate(("w", "w:gz")):
        tar = write_tar(tmp_path / f"{number}.tar", sorted_files(10, seed=number), mode)
        storage.write_atomically(f"{s3}/raw/{number}.tar", tar.read_bytes())
    dataprep.convert(f"{tmp_path}/*.tar", out, records_per_file=8)
    dataprep.convert(f"{s3}/raw/*.tar", f"{s3}/set", records_per_file=8)
    stored, local = stored_files(f"{s3}/set"), tree(out)
    assert (
        json.loads(stored.pop("manifest.json"))["shards"]
        == json.loads(local.pop("manifest.json"))["shards"]
    )
    for files in (stored, local):  # A ledger names its sources.
        del files[next(name for name in files if name.startswith("_ledger/"))]
    assert stored == local
    for uri in (f"{s3}/set", f"{s3}/set/data", f"{s3}/set/data/*"):
        assert read_all(open_reader(uri), 3) == records_of(out)

    with pytest.raises(DataprepError, match="already exists"):
        dataprep.convert(f"{s3}/raw", f"{s3}/set")
    dataprep.convert(f"{s3}/raw/0.tar", f"{s3}/set", overwrite=True, workers=1)
    dataprep.convert(f"{s3}/raw/1.tar", f"{s3}/set", append=True, workers=1)
    assert read_all(open_reader(f"{s3}/set")) == records_of(out)
    storage.remove(f"{s3}/set/data/data-00001.recordio")
    assert list(dataprep.verify(f"{s3}/set", workers=1).problems) == [
        f"{s3}/set/data/data-00001.recordio"
    ]


def test_a_live_lease_is_respected_and_a_silent_one_is_taken_over(s3, monkeypatch):
    out = f"{s3}/leased"
    monkeypatch.setattr(locking, "_SECONDS_PER_BEAT", 0.2)
    with (
        locking.locked(out),
        pytest.raises(DataprepError, match="Another job"),
        locking.locked(out),
    ):
        pass
    monkeypatch.setattr(locking, "_SECONDS_PER_BEAT", threading.TIMEOUT_MAX)
    monkeypatch.setattr(locking, "_SECONDS_TO_EXPIRE", 1)
    with locking.locked(out) as frozen:
        with locking.locked(out) as successor:
            successor()
            with pytest.raises(DataprepError, match="Another job"):
                frozen()
        with pytest.raises(DataprepError, match="Another job"):
            frozen()
