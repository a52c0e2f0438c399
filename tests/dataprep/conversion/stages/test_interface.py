"""A stage that knows only the interface works beside the others."""

import itertools
from typing import NamedTuple

import pytest

import dataprep
from dataprep.conversion import stages
from dataprep.conversion.job import Part, Slice, TaskResult
from dataprep.conversion.parts import PartWriter, name_by_slices
from dataprep.conversion.stages.base import Stage, count_records
from dataprep.history.trace import trace
from readers import open_reader
from tests.archives import write_tar
from tests.stored import examples_of


class Reverse(Stage):
    def apply(self, parts, context):
        tasks = map(ReverseOne, reversed(parts))
        results = context.runner.run_stage("Reversing", tasks, count_records(parts))
        return [part for result in results for part in result.parts]


class ReverseOne(NamedTuple):
    part: Part

    @property
    def name(self):
        return name_by_slices("reverse", [Slice.whole(self.part)])

    @property
    def inputs(self):
        return self.part.shard.records

    def run(self, job):
        with PartWriter(job, self.name, self.part.shard.split) as writer:
            for at in reversed(range(self.inputs)):
                writer.write_slice(job, Slice(self.part, at, at + 1))
            return TaskResult(self.name, writer.finish())


@pytest.fixture(autouse=True)
def reversing(monkeypatch):
    usual = stages.stages_for
    for user in ("stages", "tasks.output", "tasks.task", "decisions.update"):
        name = f"dataprep.conversion.{user}.stages_for"
        monkeypatch.setattr(name, lambda options: [Reverse(), *usual(options)])


def names_in(out):
    return [example["filename"][0].decode() for example in examples_of(out)]


def test_its_records_are_packed_and_traced_and_an_update_redoes_them(tar, out, files):
    dataprep.convert(tar, out)
    assert names_in(out) == [name for name, _ in reversed(files)]
    assert [one.name for one in trace(open_reader(out), 0).inputs] == [files[-1][0]]
    write_tar(tar, files[1:])
    assert "a stage rearranges" in dataprep.convert(tar, out, update=True).reasons[0]
    assert names_in(out) == [name for name, _ in reversed(files[1:])]


def test_a_later_shuffle_mixes_what_it_wrote(tar, out, files):
    dataprep.convert(tar, out, shuffle=True)
    places = [[name for name, _ in files].index(name) for name in names_in(out)]
    assert sorted(places) == list(range(len(files)))
    assert sum(abs(one - other) == 1 for one, other in itertools.pairwise(places)) < 10
