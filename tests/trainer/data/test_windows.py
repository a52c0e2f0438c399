import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.windows import EpochPlan, Position, choose_layout, share_in_order, share_of_batch

shard_sets = (
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 60)), min_size=1, max_size=6)
    .filter(lambda spans: any(count for _, count in spans))
    .map(lambda spans: {f"shard-{i}": span for i, span in enumerate(spans)})
)


def layout_of(shards, capacity=20, task_records=3, workers=1, batch_size=4, seed=0, shuffle=True):
    records = sum(count for _, count in shards.values())
    return choose_layout(
        records,
        capacity=capacity,
        task_records=task_records,
        workers=workers,
        batch_size=batch_size,
        seed=seed,
        shuffle=shuffle,
    )


def records_of(tasks):
    return [(task.shard_name, at) for task in tasks for at in range(task.start, task.end)]


def every_record(shards):
    return [(name, at) for name, (first, n) in shards.items() for at in range(first, first + n)]


def stripe(plan, number):
    tasks, places = plan.stripe(number)
    read = records_of(tasks)
    return [read[place] for place in places]


def epoch(plan):
    return [record for number in range(plan.stripe_count) for record in stripe(plan, number)]


@given(shard_sets, st.integers(1, 400), st.integers(1, 9), st.integers(1, 4), st.data())
def test_any_history_of_stops_and_worker_counts_gives_each_record_once(
    shards, capacity, task_records, workers, data
):
    position = Position(layout_of(shards, capacity, task_records, workers, batch_size=5))
    plan = EpochPlan(shards, position.layout, epoch=1)
    seen = []
    for limit in [*data.draw(st.lists(st.integers(0, 30), max_size=4)), 10**6]:
        workers = data.draw(st.integers(1, 4))
        cursors = []
        for rank in range(workers):
            left = [
                ((number, place), record)
                for number, taken in position.lane(plan.stripe_count, rank, workers)
                for place, record in list(enumerate(stripe(plan, number)))[taken:]
            ]
            count = limit + rank  # Workers needn't keep pace with each other.
            seen += [record for _, record in left[:count]]
            cursors.append(left[count][0] if count < len(left) else None)
        stored = json.dumps(position.advanced(plan.stripe_count, cursors).to_json())
        position = Position.from_json(json.loads(stored))
    assert sorted(seen) == sorted(every_record(shards))


@given(shard_sets, st.integers(1, 50))
def test_without_shuffling_the_order_is_the_sources(shards, capacity):
    plan = EpochPlan(shards, layout_of(shards, capacity, shuffle=False), 0)
    assert epoch(plan) == every_record(shards)


@given(shard_sets, st.integers(1, 7))
def test_shares_in_order_are_equal_and_cover_everything(shards, workers):
    shares = [records_of(share_in_order(shards, rank, workers)) for rank in range(workers)]
    assert list(itertools.chain(*shares)) == every_record(shards)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_data_that_fits_one_window_gives_the_same_global_batches_on_any_workers():
    shards = {"a": (0, 50), "b": (0, 3)}
    alone = epoch(EpochPlan(shards, layout_of(shards, 100, batch_size=8), 0))
    plan = EpochPlan(shards, layout_of(shards, 100, workers=3, batch_size=8), 0)
    for step in range(7):
        sizes = [share_of_batch(8, rank, 3) for rank in range(3)]
        parts = [stripe(plan, rank)[step * n : (step + 1) * n] for rank, n in enumerate(sizes)]
        assert sorted(itertools.chain(*parts)) == sorted(alone[step * 8 : step * 8 + 8])


def test_each_window_of_data_sorted_by_class_holds_every_class():
    shards = {f"class-{digit}": (0, 10_000) for digit in range(10)}
    plan = EpochPlan(shards, layout_of(shards, 5120, task_records=20, batch_size=32), 0)
    for number in range(plan.stripe_count):
        records = stripe(plan, number)
        assert len(records) <= 5120
        assert len({name for name, _ in records[:500]}) == 10


def test_the_order_depends_on_the_seed_and_the_epoch():
    shards = {"a": (0, 50)}
    orders = [
        tuple(epoch(EpochPlan(shards, layout_of(shards, seed=seed), number)))
        for seed, number in [(0, 0), (0, 0), (0, 1), (1, 0)]
    ]
    assert orders[0] == orders[1]
    assert len(set(orders)) == 3


RELEASED = Path(__file__).parents[2] / "fixtures" / "training-positions-v1.json"


@pytest.mark.parametrize("case", json.loads(RELEASED.read_text()))
def test_a_released_position_leaves_the_records_and_seeds_that_the_release_left(case):
    position = Position.from_json(Position.from_json(case["position"]).to_json())
    plan = EpochPlan(case["shards"], position.layout, case["epoch"])
    assert case["left"] == [
        {"seed": plan.seed(n), "records": [f"{name}{at}" for name, at in stripe(plan, n)[taken:]]}
        for n, taken in position.lane(plan.stripe_count, 0, 1)
    ]


def test_a_billion_records_are_planned_without_listing_them():
    shards = {f"shard-{i}": (0, 10_000) for i in range(100_000)}
    layout = layout_of(shards, 1 << 20, task_records=4096, workers=16, batch_size=1024)
    plan = EpochPlan(shards, layout, 0)
    assert plan.stripe_count % 16 == 0
    assert 0.9 < np.sum([task.end - task.start for task in plan.stripe(5)[0]]) / 2**20 <= 1
    assert len(json.dumps(Position(layout).advanced(plan.stripe_count, [(500, 1)]).to_json())) < 300
