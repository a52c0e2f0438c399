"""Each Python name, command and flag that the manual shows exists."""

import pkgutil
import re
from pathlib import Path

import click
import pytest

from jobs.cli import main
from tests import public

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGE = "|".join(public.PACKAGES)
# Flags of the other programs that the manual runs.
FOREIGN_FLAGS = {"--archives", "--conf", "--py-files"}
# A logger and a group of entry points.
NOT_IMPORTED = {"dataprep.model", "dataprep.readers"}


def python_names(text):
    yield from re.findall(rf"(?<![\w./\"=-])(?:{PACKAGE})(?:\.\w+)+(?![\w/-])", text)
    for module, names in re.findall(rf"from ((?:{PACKAGE})[\w.]*) import ([\w, ]+)", text):
        yield from (f"{module}.{name.split()[0]}" for name in names.split(",") if name.strip())


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def flags_by_command(command=main, name="dataprep"):
    context = click.Context(command)
    found = {name: {f for p in command.get_params(context) for f in p.opts + p.secondary_opts}}
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            found |= flags_by_command(command.get_command(context, child), f"{name} {child}")
    return found


def unknown_in_commands(text):
    commands = flags_by_command()
    for line in re.findall(r"(?m)^(?:```\w+\n| *)(dataprep [^|#>\n]*)", text.replace("\\\n", "")):
        name = max((name for name in commands if f"{line} ".startswith(f"{name} ")), key=len)
        known = commands[name] | (commands["dataprep train"] if " k8s " in name else set())
        flags = re.findall(r" (--[\w-]+)", line.replace("_", "-"))
        yield from (f"{name} {flag}" for flag in flags if flag not in known)


@pytest.mark.slow
def test_the_python_names_exist():
    names = {name for page in PAGES for name in python_names(page.read_text())}
    assert "dataprep.convert" in names
    assert [name for name in sorted(names - NOT_IMPORTED) if not exists(name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_takes_its_flags(page):
    assert list(unknown_in_commands(page.read_text())) == []


def test_a_flag_of_another_command_is_found():
    text = "```sh\ndataprep verify out \\\n    --json --epochs 3\n```"
    assert list(unknown_in_commands(text)) == ["dataprep verify --epochs"]


def test_the_flags_in_the_prose_exist():
    shown = {flag for page in PAGES for flag in re.findall(r"`(--[a-z-]+)[` ]", page.read_text())}
    assert "--hook" in shown
    assert shown.difference(FOREIGN_FLAGS, *flags_by_command().values()) == set()


def test_the_architecture_page_and_the_reference_list_the_public_modules():
    page = (ROOT / "docs" / "architecture.md").read_text()
    section = page.split("## The public surface")[1].split("\n## ")[0]
    assert set(public.MODULES) <= set(re.findall(r"`([\w.]+)`", section))
    listed = re.search(r"PUBLIC := ((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text())[1]
    assert listed.replace("\\", "").split() == list(public.MODULES)
