"""Passes, ranks and states, under a `TaskLoader` and under the loaders that we don't build."""

import copy
import itertools
import json
import pickle

import pytest

from readers import DataprepError
from tests.readers.torch.test_dataset import flat, loader_of, make

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def task_loader(*sizes, workers=0, persistent=False, drop_last=False, **options):
    from readers.torch import TaskLoader

    return TaskLoader(
        make(*sizes, **options),
        batch_size=4,
        num_workers=workers,
        persistent_workers=persistent,
        drop_last=drop_last,
        collate_fn=list,
    )


def epoch_of(number, *sizes):
    dataset = make(*sizes)
    dataset.set_epoch(number)
    return list(dataset)


def is_epoch(batches, number, *sizes):
    """Tell whether batches of 4 are those of this epoch, whichever workers made them."""
    records = epoch_of(number, *sizes)
    return sorted(batches) == sorted(records[at : at + 4] for at in range(0, len(records), 4))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def test_each_pass_is_the_next_epoch_whoever_makes_it():
    dataset = make(41)
    for number, workers in enumerate([0, 2, 3, 0]):
        assert is_epoch(list(loader_of(dataset, batch_size=4, num_workers=workers)), number, 41)
        assert dataset.epoch == number
    loader = loader_of(dataset, batch_size=4, num_workers=2, persistent_workers=True)
    assert is_epoch(list(loader), 4, 41) and is_epoch(list(loader), 5, 41)
    dataset.set_epoch(1)
    assert is_epoch(list(loader), 1, 41) and is_epoch(list(loader), 2, 41)
    twin = copy.deepcopy(dataset)
    assert is_epoch(list(loader_of(twin, batch_size=4, num_workers=1)), 3, 41)
    assert (dataset.epoch, twin.epoch) == (2, 3)


def test_a_wrapper_that_loops_in_its_workers_gets_one_epoch_after_another():
    from torch.utils.data import IterableDataset

    class Twice(IterableDataset):
        inner = make(40)

        def __iter__(self):
            for _ in range(2):
                yield from self.inner

    batches = list(loader_of(Twice(), batch_size=4, num_workers=2))
    assert is_epoch(batches[:10], 0, 40) and is_epoch(batches[10:], 1, 40)


def test_a_loaded_state_serves_one_pass_of_a_plain_loader():
    dataset = make(40)
    head = list(itertools.islice(dataset, 8))
    dataset.load_state_dict(dataset.state_dict())
    loader = loader_of(dataset, batch_size=4, num_workers=2)
    assert sorted(head + flat(loader)) == list(range(40)) and is_epoch(list(loader), 1, 40)


def test_the_rank_is_found_when_a_pass_starts(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = make(6, shuffle=False)
    assert len(dataset) == 3
    with pytest.raises(DataprepError, match="which one"):
        list(dataset)
    monkeypatch.setenv("RANK", "1")
    assert list(dataset) == [3, 4, 5]


@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"workers": 2}, {"workers": 3, "persistent": True}],
    ids=str,
)
def test_a_loader_resumes_with_the_very_batches_in_this_epoch_and_the_next(options):
    loader = task_loader(30, **options)
    first = [(batch, saved(loader)) for batch in loader]
    at_end, second = saved(loader), list(loader)
    assert len(first) == len(second) == len(loader) and second != [batch for batch, _ in first]
    for stop in (3, len(first)):
        loader.load_state_dict(first[stop - 1][1])
        assert saved(loader)["left"] == first[stop - 1][1]["left"] or stop == len(first)
        assert list(loader) == [batch for batch, _ in first[stop:]]
        assert list(loader) == second
    resumed = task_loader(30, **options)
    resumed.load_state_dict(at_end)
    assert list(resumed) == second


def test_a_state_of_two_ranks_resumes_on_three_with_other_workers():
    seen, state = [], None
    for ranks, workers, steps in [(2, 2, 3), (3, 0, None)]:
        loaders = [task_loader(60, workers=workers, rank=n, world_size=ranks) for n in range(ranks)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            seen += flat(itertools.islice(loader, steps))
        state = saved(loaders[0])
    assert sorted(seen) == list(range(60))


def test_a_loader_that_was_pickled_for_a_spawned_rank_follows_lightnings_epoch():
    loader = pickle.loads(pickle.dumps(task_loader(30, workers=1)))
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    assert flat(batches) == epoch_of(3, 30) and loader.dataset.epoch == 3


def test_a_batch_that_failed_is_not_counted():
    loader = task_loader(30, transform=lambda record: record + 1)
    with pytest.raises(TypeError):
        next(iter(loader))
    resumed = task_loader(30)
    resumed.load_state_dict(saved(loader))
    assert flat(resumed) == epoch_of(0, 30)


def test_a_look_at_the_dataset_leaves_the_loaders_state_alone():
    loader = task_loader(30)
    head = next(iter(loader))
    next(iter(loader.dataset))
    resumed = task_loader(30)
    resumed.load_state_dict(saved(loader))
    assert head + flat(resumed) == epoch_of(0, 30)


def test_a_state_behind_a_wrapper_is_refused():
    from torch.utils.data import IterableDataset

    from readers.torch import TaskLoader

    def sort_ahead(records):
        yield from sorted(itertools.islice(records, 10))

    class Sorting(IterableDataset):
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return sort_ahead(iter(self.inner))

    for wrap in (sort_ahead, lambda dataset: loader_of(Sorting(dataset))):
        next(iter(wrap(dataset := make(30))))
        with pytest.raises(DataprepError, match="wrapper"):
            dataset.state_dict()
    with pytest.raises(DataprepError, match="Sorting"):
        TaskLoader(Sorting(dataset))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sets_epochs", [False, True])
def test_a_stateful_loader_that_had_finished_goes_on_with_the_next_epoch(workers, sets_epochs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (
        StatefulDataLoader(make(40), batch_size=4, num_workers=workers, collate_fn=list)
        for _ in range(2)
    )
    first.dataset.set_epoch(4)
    assert is_epoch(list(first), 4, 40)
    second.load_state_dict(first.state_dict())
    if sets_epochs:
        second.dataset.set_epoch(5)
    assert is_epoch(list(second), 5, 40) and is_epoch(list(second), 6, 40)
