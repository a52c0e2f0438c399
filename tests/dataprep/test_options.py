"""The conversion's options, as the command and the Python function take them."""

import inspect

import dataprep
from dataprep.options import DECLARATIONS, ConvertOptions
from jobs.cli.convert import convert

KEYWORDS = {
    name: one.default
    for name, one in inspect.signature(dataprep.convert).parameters.items()
    if one.kind is one.KEYWORD_ONLY
}


def test_the_command_and_the_function_have_the_same_options():
    flags = {one.name for one in convert.params} - {"paths", "as_json", "debug"}
    assert flags == KEYWORDS.keys() - {"progress"} >= DECLARATIONS.keys()


def test_the_command_and_the_function_have_the_declared_defaults():
    typed = convert.make_context("convert", ["in", "out"]).params
    for defaults in (typed, KEYWORDS):
        given = {name: defaults[name] for name in DECLARATIONS}
        assert ConvertOptions.parse(**given) == ConvertOptions.parse()
