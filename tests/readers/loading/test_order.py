import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers.loading.order import EpochOrder, TaskCut, equal_windows


def order_of(records, tasks, window, seed=0, epoch=0):
    bounds = equal_windows(records, -(-records // window))
    return EpochOrder([TaskCut(records, tasks, window)], bounds, seed=seed, epoch=epoch)


def served(order):
    return np.concatenate([order.window(index) for index in range(order.windows)])


@given(st.integers(1, 3000), st.integers(1, 9), st.integers(20, 4000), st.data())
def test_each_position_has_its_own_record_however_it_is_asked_for(records, tasks, window, data):
    whole = served(order := order_of(records, tasks, window))
    assert sorted(whole) == list(range(records))
    start = data.draw(st.integers(0, records - 1))
    end = data.draw(st.integers(start + 1, records))
    assert np.concatenate([*order.at([[start, end]])]).tolist() == whole[start:end].tolist()


@given(st.integers(0, 10_000), st.integers(1, 50), st.integers(1, 40))
def test_no_window_is_small(records, count, unit):
    sizes = np.diff(bounds := equal_windows(records, count, unit))
    assert bounds[-1] == records and not (sizes[:-1] % unit).any()
    assert not records or sizes.max() - sizes.min() <= unit


@pytest.mark.parametrize(("size", "in_block"), [(3000, 87), (100_000, 3)])
@pytest.mark.parametrize("total", [50_000_000, 1_000_000_000])
def test_batches_of_sorted_classes_are_nearly_as_mixed_as_a_true_shuffle(size, in_block, total):
    records = total // size
    labels = served(order_of(records, in_block, (32 << 20) // size)) * 100 // records

    def classes(labels):
        return np.array([len(set(batch)) for batch in labels[: records // 64 * 64].reshape(-1, 64)])

    ours, true = classes(labels), classes(np.random.default_rng(0).permutation(labels)).mean()
    assert ours.mean() >= 0.85 * true and ours.min() >= 0.5 * true


def test_the_seed_and_the_epoch_change_which_records_share_a_window():
    firsts = [order_of(4000, 10, 1280, *key).window(0) for key in [(0, 0), (0, 1), (1, 0)]]
    assert all(len(np.intersect1d(firsts[0], other)) < 450 for other in firsts[1:])


def test_the_order_that_saved_positions_refer_to_never_changes():
    assert served(order_of(1000, 2, 300, seed=7, epoch=1))[::100].tolist() == [
        740,
        975,
        251,
        284,
        609,
        509,
        517,
        852,
        806,
        727,
    ]
