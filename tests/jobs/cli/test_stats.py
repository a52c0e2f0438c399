"""The commands that read every record offer what their Python functions do, with equal defaults."""

import inspect

import pytest

import dataprep
from jobs.cli import datasets, stats

# `--reader` and `--columns` go into `reader_options`, and the others say how a result is shown.
ONLY_FLAGS = {"reader", "columns", "as_json", "debug"}


def flag_defaults(command):
    """Return the value that each option of the command has when it isn't given."""
    arguments = ["x" for param in command.params if param.param_type_name == "argument"]
    values = command.make_context(command.name, arguments).params
    return {name: value for name, value in values.items() if name not in ONLY_FLAGS}


@pytest.mark.parametrize(
    ("command", "function", "only_command", "only_function"),
    [
        (stats.stats, dataprep.stats, set(), {"thumbnails"}),
        (stats.compare, dataprep.compare, set(), {"thumbnails"}),
        (stats.report, dataprep.compare, {"output"}, set()),
        (stats.export, dataprep.export, set(), set()),
        (datasets.verify, dataprep.verify, set(), set()),
    ],
    ids=["stats", "compare", "report", "export", "verify"],
)
def test_a_command_agrees_with_its_function(command, function, only_command, only_function):
    flags = flag_defaults(command)
    keywords = {name: one.default for name, one in inspect.signature(function).parameters.items()}
    assert flags.keys() - keywords.keys() == only_command
    assert keywords.keys() - flags.keys() == only_function | {"progress"}
    # Only the report shows thumbnails, so only it makes some by default.
    for name in (flags.keys() & keywords.keys()) - {"thumbnails"}:
        if keywords[name] is not inspect.Parameter.empty:
            assert (flags[name] or None) == (keywords[name] or None), name
