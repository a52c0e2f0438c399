import collections
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dataprep
from readers import DataprepError
from readers.loading.access import RandomAccess
from tests.readers.numbered import Numbered

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def make(*sizes, **options):
    from readers.torch import TaskDataset

    small = {"shuffle": True, "records_per_task": 4, "shuffle_window": 10, "transform": int}
    return TaskDataset(Numbered(*sizes), **small | options)


def loader_of(dataset, **options):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, collate_fn=list, **options)


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def test_two_ranks_with_two_workers_see_each_record_once_across_a_kill(tmp_path):
    for number, (start, end) in enumerate(itertools.pairwise([0, 3, 120, 121, 202])):
        pq.write_table(pa.table({"id": range(start, end)}), tmp_path / f"{number}.parquet")
        dataprep.convert(
            tmp_path / f"{number}.parquet", tmp_path / "d", workers=1, append=start > 0
        )
    assert [shard.records for shard in RandomAccess(tmp_path / "d").reader.shards] == [
        3,
        117,
        1,
        81,
    ]
    script = Path(__file__).with_name("ranks.py")
    command = [sys.executable, script, tmp_path / "d", tmp_path]
    subprocess.run(command, check=True, timeout=280)
    steps = [
        list(map(json.loads, (tmp_path / f"seen-{rank}").read_text().splitlines()))
        for rank in range(2)
    ]
    assert len(steps[0]) == len(steps[1])
    first, second = (flat(ids for at, ids in flat(steps) if at == epoch) for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(202))
    assert first != second


@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=4),
    st.integers(1, 5),
    st.sampled_from(["pad", "drop", "keep"]),
    st.booleans(),
    st.integers(0, 9),
)
def test_ranks_share_an_epoch_and_say_what_they_padded(sizes, ranks, uneven, shuffle, stop):
    shares = []
    for rank in range(ranks):
        options = {"rank": rank, "world_size": ranks, "uneven": uneven, "shuffle": shuffle}
        dataset, resumed = make(*sizes, **options), make(*sizes, **options)
        dataset.set_epoch(3)
        head = list(itertools.islice(dataset, stop))
        resumed.load_state_dict(json.loads(json.dumps(dataset.state_dict())))
        resumed.set_epoch(3)
        shares.append(head + list(resumed))
        resumed.set_epoch(3)
        assert shares[-1] == list(resumed) and len(shares[-1]) == len(dataset)
    assert sorted(flat(shares) + dataset.dropped) == sorted([*range(sum(sizes)), *dataset.padded])
    assert len(dataset.padded + dataset.dropped) < ranks
    assert max(map(len, shares)) - min(map(len, shares)) <= (uneven == "keep")


def test_choosing_a_window_opens_nothing_that_forked_workers_would_share():
    class Opening(Numbered):
        opened = False

        def read_records(self, task):
            self.opened = True
            return super().read_records(task)

    from readers.torch import TaskDataset

    dataset = TaskDataset(reader := Opening(50), shuffle=True, transform=int)
    assert not reader.opened and sorted(dataset) == list(range(50))


def test_the_order_that_saved_states_refer_to_never_changes():
    assert list(make(700, 300, shuffle_window=100))[::125] == [
        264,
        294,
        61,
        410,
        953,
        729,
        146,
        668,
    ]


def test_padding_is_announced(caplog):
    assert len(make(7, rank=0, world_size=2).padded) == 1
    assert "repeats 1" in caplog.text


def test_torchrun_variables_give_the_rank(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(make(6, shuffle=False)) == [3, 4, 5]


def test_the_number_of_workers_may_change_at_every_restart():
    seen, state = [], None
    for workers, steps in [(3, 4), (0, 2), (2, 1), (3, 8), (2, None)]:
        dataset = make(30, 31)
        if state:
            dataset.load_state_dict(state)
        loader = loader_of(dataset, batch_size=4, num_workers=workers)
        seen += flat(itertools.islice(dataset.track(loader), steps))
        state = dataset.state_dict()
    assert sorted(seen) == list(range(61)) and not any(state["left"])
    wider = make(30, 31, rank=0, world_size=4)
    wider.load_state_dict(state)
    assert list(wider) == []


@pytest.mark.parametrize("options", [{}, {"uneven": "keep", "rank": 0, "world_size": 2}])
def test_a_resumed_loader_gives_the_very_same_batches(options):
    def run(state=None):
        dataset = make(30, 35, **options)
        if state:
            dataset.load_state_dict(json.loads(json.dumps(state)))
        batches = dataset.track(loader_of(dataset, batch_size=4, num_workers=3))
        return [(batch, dataset.state_dict()) for batch in batches]

    whole = run()
    for stop in (1, 5):
        assert run(whole[stop - 1][1]) == whole[stop:]


@given(
    st.integers(0, 90),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 6)), max_size=3),
    st.sampled_from(["keep", "pad"]),
)
def test_the_ranks_may_change_at_every_restart(count, stops, uneven):
    seen, padded, state = [], [], None
    for ranks, size, steps in [*stops, (3, 2, None)]:
        options = {"world_size": ranks, "uneven": uneven, "batch_size": size, "transform": list}
        datasets = [make(count, rank=rank, **options) for rank in range(ranks)]
        for dataset in datasets:
            if state:
                dataset.load_state_dict(json.loads(json.dumps(state)))
            seen += map(int, flat(itertools.islice(dataset, steps)))
        padded += datasets[0].padded
        state = datasets[0].state_dict()
    counts = collections.Counter(seen)
    assert sorted(counts) == list(range(count))
    assert counts <= collections.Counter([*range(count), *padded])


def test_persistent_workers_follow_the_epoch():
    dataset = make(40)
    head = list(itertools.islice(dataset, 9))
    dataset.load_state_dict(dataset.state_dict())
    loader = loader_of(dataset, batch_size=4, num_workers=2, persistent_workers=True)
    assert sorted(head + flat(dataset.track(loader))) == list(range(40))
    orders = []
    for epoch in (1, 2):
        dataset.set_epoch(epoch)
        orders.append(flat(dataset.track(loader)))
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(40)) and orders[0] != orders[1]
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(DataprepError, match="new DataLoader"):
        list(loader)


def test_state_is_refused_where_it_would_be_wrong():
    dataset = make(20)
    state = dataset.state_dict()
    for other in (make(21), make(20, seed=1), make(20, shuffle=False)):
        with pytest.raises(DataprepError, match="lost or repeated"):
            other.load_state_dict(state)
    loader = loader_of(dataset, num_workers=1)
    next(dataset.track(loader))
    assert dataset.state_dict()["left"] == [[[1, 20]]]
    next(iter(loader))
    with pytest.raises(DataprepError, match="track"):
        dataset.state_dict()


def test_version_1_state_still_loads():
    stored = json.loads((Path(__file__).parents[2] / "fixtures/torch-state-v1.json").read_text())
    dataset = make(30, 31, seed=7)
    dataset.load_state_dict(stored["state"])
    assert sorted(stored["seen"] + list(dataset)) == list(range(61))


def test_random_access_is_a_map_style_dataset():
    loader = loader_of(RandomAccess(Numbered(9, 14)), batch_size=5, shuffle=True, num_workers=2)
    assert sorted(map(int, flat(loader))) == list(range(23))
