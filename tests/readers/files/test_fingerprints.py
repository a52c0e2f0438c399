import json
import os
from pathlib import Path

import pytest

from readers import DataprepError, TaskQueue, open_reader
from readers.base import digest
from tests.archives import write_tar
from trainer.migrations import upgrade_identity

# What release 0.1 saved for the folder `pets`.
RELEASED = json.loads((Path(__file__).parents[2] / "fixtures/folder-states-v1.json").read_text())


@pytest.fixture
def pets(tmp_path):
    for name in ("cat/1.jpg", "cat/2.jpg", "dog/3.jpg"):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
        os.utime(path, (1000, 1000))
    return tmp_path / "pets"


def test_a_state_is_refused_once_a_file_has_moved_to_another_class(pets):
    state = TaskQueue(pets).state_dict()
    TaskQueue(pets.rename(pets := pets.with_name("moved"))).load_state_dict(state)
    (pets / "cat/2.jpg").rename(pets / "dog/2.jpg")
    with pytest.raises(DataprepError, match="data fingerprint"):
        TaskQueue(pets).load_state_dict(state)


def test_a_nested_archive_that_moves_to_another_class_changes_the_fingerprint(tmp_path):
    (tmp_path / "cat").mkdir()
    write_tar(tmp_path / "cat/a.tar", [("1.jpg", b"1")])
    before = open_reader(tmp_path, reader="tar", nested=True).fingerprint()
    (tmp_path / "cat").rename(tmp_path / "dog")
    assert open_reader(tmp_path, reader="tar", nested=True).fingerprint() != before


def test_released_states_and_checkpoints_match_only_their_own_data(pets):
    def matches():
        reader, stored = open_reader(pets), {"data": RELEASED["identity"], "optimizer": "SGD"}
        now = digest([reader.fingerprint(), list(reader.create_shards().values())])
        return upgrade_identity(stored, None, reader)["data"] == now

    TaskQueue(pets).load_state_dict(RELEASED["queue"])
    assert matches()
    (pets / "cat/1.jpg").write_text("edited")
    with pytest.raises(DataprepError, match="data fingerprint"):
        TaskQueue(pets).load_state_dict(RELEASED["queue"])
    assert not matches()
