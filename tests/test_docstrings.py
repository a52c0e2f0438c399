"""Everything public has a docstring that explains its arguments, with an example that runs."""

import dataclasses
import doctest
import enum
import inspect
import re

import pytest

from tests import public

pytestmark = [pytest.mark.system, pytest.mark.parametrize("module", public.MODULES)]


def is_only_received(value):
    """Return True for errors, enums and results, which users get and don't construct."""
    return inspect.isclass(value) and (
        issubclass(value, Exception | enum.Enum | tuple) or dataclasses.is_dataclass(value)
    )


def gaps(name, value):
    text = inspect.getdoc(value) or ""
    if not text:
        yield f"{name} has no docstring"
    if is_only_received(value):
        return
    if ">>>" not in text:
        yield f"{name} has no example"
    if inspect.isclass(value):
        text += inspect.getdoc(value.__init__) or ""
    for parameter in inspect.signature(value).parameters.values():
        is_named = not parameter.kind.name.startswith("VAR")
        if is_named and not re.search(rf"(?m)^ +(\w+, )*{parameter.name}(, \w+)*:", text):
            yield f"{name} doesn't explain {parameter.name}"


def test_each_public_name_is_explained(module):
    assert [gap for item in public.exported(module).items() for gap in gaps(*item)] == []


def test_the_examples_run(module, tmp_path, monkeypatch, request):
    if module == "dataprep":  # Its examples find this session, which is stopped afterwards.
        request.getfixturevalue("spark")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, value in public.exported(module).items():
        for example in doctest.DocTestFinder().find(value, name):
            (folder := tmp_path / example.name).mkdir()
            monkeypatch.chdir(folder)
            runner.run(example)
    assert runner.tries and not runner.failures
