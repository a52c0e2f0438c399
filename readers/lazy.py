"""Imports that wait until first use, so that start-up stays short."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any


class LazyModule:
    """A stand-in for a module, which imports it when one of its attributes is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Build a package's `__getattr__`, which imports each exported name on first use.

    `homes` maps each name to the submodule that defines it. To export a submodule, map its name to
    itself.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return module if homes[name] == name else getattr(module, name)

    return find
