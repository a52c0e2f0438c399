"""Describes the public surface: every name, parameter and flag that users can rely on.

`python -m tests.surface` prints it. Each release's is kept in `fixtures/surface-*.json`.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil

import click

PUBLIC_MODULES = (
    "dataprep",
    "readers",
    "readers.examples",
    "readers.odps",
    "readers.recordio",
    "readers.tensorflow",
    "readers.testing",
    "readers.tfrecord",
    "readers.torch",
    "trainer",
    "trainer.callbacks",
    "trainer.layers",
)
# Classes that users meet without importing them: results, and the keywords behind `**options`.
_REACHED = {
    "dataprep.verify()": "dataprep.verification:VerifyResult",
    "trainer.train()": "trainer.results:TrainResult",
    "trainer.evaluate()": "trainer.results:EvaluateResult",
    "trainer.predict()": "trainer.results:PredictResult",
    "trainer.train(**)": "trainer.options:TrainOptions",
    "trainer.evaluate(**)": "trainer.options:EvaluateOptions",
    "trainer.predict(**)": "trainer.options:PredictOptions",
}
_READERS = ("dataset", "recordio", "tfrecord", "tar", "zip", "folder", "parquet", "csv", "jsonl")
_PACKAGES = ("readers", "dataprep", "trainer")
_PROTOCOLS = ("__enter__", "__getitem__", "__getitems__", "__iter__", "__len__")


def describe():
    """Each public name -> its parameters, or None for one that isn't called."""
    from jobs.cli import main
    from readers import registry

    surface = {}
    for name in PUBLIC_MODULES:
        module = importlib.import_module(name)
        for member in module.__all__:
            surface |= _described(f"{name}.{member}", getattr(module, member))
    for name, home in _REACHED.items():
        reached = pkgutil.resolve_name(home)
        if name.endswith("(**)"):
            surface[name] = _parameters(reached)
        else:
            surface |= {f"{name}.{member}": None for member in _members(reached)}
    for name in _READERS:
        surface[f"open_reader(reader={name!r})"] = _parameters(registry._factory(name))
    return surface | _command("$ dataprep", main)


def _described(name, value):
    if inspect.ismodule(value) or not callable(value):
        return {name: None}
    if not inspect.isclass(value):
        return {name: _parameters(value)}
    is_built = not issubclass(value, enum.Enum | Exception)
    found = {name: _parameters(value.__init__)[1:] if is_built else None}
    for member in _members(value):
        method = getattr(value, member, None)
        is_method = inspect.isfunction(method) or inspect.ismethod(method)
        found[f"{name}.{member}"] = _parameters(method) if is_method else None
    return found


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] in _PACKAGES]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def _parameters(function):
    """Each one's name, kind and default. A default is given where it is a plain value."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is parameter.empty:
            default = "" if parameter.kind.name.startswith("VAR") else "required"
        else:
            default = repr(default) if isinstance(default, int | float | str | None) else ""
        described.append([parameter.name, parameter.kind.name, default])
    return described


def _command(name, command):
    found = {name: None}
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            for flag in parameter.opts + parameter.secondary_opts:
                found[f"{name} {flag}{'' if parameter.is_flag else ' VALUE'}"] = None
                for choice in getattr(parameter.type, "choices", ()):
                    found[f"{name} {flag} {choice}"] = None
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            found |= _command(f"{name} {child}", command.get_command(context, child))
    return found


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items()]
    print("{", ",\n".join(lines), "}", sep="\n")
