"""A program written against a release keeps working: nothing public goes, or changes its call."""

import json
import re
from pathlib import Path

import pytest

from tests import surface

ROOT = Path(__file__).parent.parent
RELEASES = sorted((ROOT / "tests" / "fixtures").glob("surface-*.json"))


def breaks(released, today):
    """What would stop a program that was written against `released`."""
    for name, parameters in released.items():
        if name not in today:
            yield f"{name} is gone"
        elif parameters is not None:
            now = {parameter[0]: parameter for parameter in today[name] or ()}
            for place, (parameter, kind, default) in enumerate(parameters):
                if parameter not in now:
                    yield f"{name} lost {parameter}"
                elif default not in ("required", now[parameter][2]):
                    yield f"{name} changed the default of {parameter}"
                elif kind.startswith("POSITIONAL") and today[name][place][:2] != [parameter, kind]:
                    yield f"{name} moved {parameter}"
            for parameter in now.keys() - {parameter[0] for parameter in parameters}:
                if now[parameter][2] == "required":
                    yield f"{name} now requires {parameter}"


@pytest.mark.slow
def test_all_that_was_released_is_still_there():
    today = surface.describe()
    assert RELEASES
    for release in RELEASES:
        assert list(breaks(json.loads(release.read_text()), today)) == []


A, B = ["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("today", "found"),
    [
        ({"f": [A, B, ["c", "KEYWORD_ONLY", "None"]], "g": None}, []),
        ({}, ["f is gone"]),
        ({"f": [A]}, ["f lost b"]),
        ({"f": [B, A]}, ["f moved a", "f moved b"]),
        ({"f": [A, [*B[:2], "2"]]}, ["f changed the default of b"]),
        ({"f": [A, B, ["c", "KEYWORD_ONLY", "required"]]}, ["f now requires c"]),
    ],
)
def test_each_kind_of_break_is_found(today, found):
    assert list(breaks({"f": [A, B]}, today)) == found


def test_the_architecture_page_lists_the_public_modules():
    page = (ROOT / "docs" / "architecture.md").read_text()
    section = page.split("## The public surface")[1].split("\n## ")[0]
    assert set(surface.PUBLIC_MODULES) <= set(re.findall(r"`([\w.]+)`", section))
