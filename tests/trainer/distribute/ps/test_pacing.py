"""The choice of gradients for each update, with workers that answer in any order."""

import collections
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainer
from readers.errors import DataprepError
from trainer.distribute.cluster import Cluster
from trainer.distribute.ps.pacing import Pacer, microbatches_per_batch
from trainer.options import TrainOptions

Microbatch = collections.namedtuple("Microbatch", "number records")


class Workers:
    """A dispatcher and a feed in one. `choose(n)` says which of n microbatches is finished next."""

    def __init__(self, sizes, microbatches, choose):
        self.batches = collections.deque([(i, j) for j in range(n)] for i, n in enumerate(sizes))
        self.taken, self.sent, self.microbatches, self.choose = [], [], microbatches, choose

    def peek(self):
        return self.batches[0] if self.batches else None

    def take(self):
        self.taken += self.batches[0]
        return self.batches.popleft()

    def cut(self, batch, number):
        count = min(self.microbatches, len(batch))
        return [Microbatch(number * self.microbatches + i, batch[i::count]) for i in range(count)]

    def send(self, microbatch, version):
        self.sent.append(SimpleNamespace(microbatch=microbatch, version=version))

    def receive(self):
        return self.sent.pop(self.choose(len(self.sent)))

    def __len__(self):
        return len(self.sent)


def start(sizes, workers, choose, **settings):
    options = TrainOptions(model=__file__, output="unused", strategy="ps", **settings)
    dispatcher, dropped = Workers(sizes, microbatches_per_batch(options, workers), choose), []
    return Pacer(dispatcher, dispatcher, options, workers, dropped.append), dispatcher, dropped


MODES = st.just({"use_async": True}) | st.fixed_dictionaries(
    {"grads_to_wait": st.none() | st.integers(1, 4), "sync_version_tolerance": st.integers(0, 2)}
)


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=30),
    st.integers(1, 5),
    st.integers(0, 7),
    MODES,
    st.randoms(),
)
def test_each_record_is_in_one_update_and_checkpoints_see_no_open_batch(
    sizes, workers, every, mode, random
):
    pacer, dispatcher, _ = start(sizes, workers, random.randrange, checkpoint_steps=every, **mode)
    applied = []
    for step in range(len(sizes)):
        reports = pacer.gather()
        records = [record for report in reports for record in report.microbatch.records]
        applied += records
        tolerance = mode.get("sync_version_tolerance", len(sizes))
        assert all(step - report.version <= tolerance for report in reports)
        if tolerance == 0:
            assert {batch for batch, _ in records} == {step}
        if every and (step + 1) % every == 0:
            assert pacer.idle and sorted(applied) == dispatcher.taken
    assert pacer.idle and not dispatcher.batches and not dispatcher.sent
    assert sorted(applied) == dispatcher.taken


def test_a_slow_worker_holds_nobody_up_and_its_microbatch_is_recomputed():
    answers = iter([1, 1, 1, 1, 0])
    pacer, _, dropped = start(
        [2] * 6, 2, lambda _: next(answers, 0), grads_to_wait=2, sync_version_tolerance=1
    )
    updates = [[report.microbatch.number for report in pacer.gather()] for _ in range(6)]
    assert updates[:3] == [[1, 2], [3, 4], [0, 5]]
    assert [(report.microbatch.number, report.version) for report in dropped] == [(0, 0)]


@pytest.mark.parametrize(
    ("options", "addresses", "message"),
    [
        ({"get_model_steps": 2}, None, "--get-model-steps needs --use-async"),
        ({"lr_staleness_modulation": True}, None, "modulation needs --use-async"),
        ({"use_async": True, "grads_to_wait": 2}, None, "can't go with --use-async"),
        ({}, ["worker", "ps"], "one chief"),
        ({"ps": 2}, ["worker", "ps", "chief"], "already names 1 workers and 1 servers"),
    ],
)
def test_options_that_contradict_are_refused(options, addresses, message, monkeypatch, tmp_path):
    if addresses:
        cluster = Cluster({role: ["127.0.0.1:0"] for role in addresses}, "worker", 0)
        monkeypatch.setenv("TF_CONFIG", cluster.to_json())
    with pytest.raises(DataprepError, match=message):
        trainer.train(__file__, tmp_path, tmp_path / "out", strategy="ps", **options)
