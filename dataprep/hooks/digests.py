"""A digest of a function or any other value, which is the same in every process.

A pickle's bytes won't do. They follow the order of sets, which changes with each process, and hold
line numbers, file names and random ids of classes.
"""

from __future__ import annotations

import contextlib
import dis
import hashlib
import io
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from readers.errors import DataprepError

_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)
_CLASS_BOOKKEEPING = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")


def value_digest(value: object) -> str:
    """Hash a value, or a function with its code, defaults, closure and the globals that it names.

    An importable function or class counts by its name alone, since `usage` tracks its module.
    """
    try:
        return _digest(value, {})
    except Exception as error:
        raise DataprepError(
            f"The hook can't be sent to workers ({error}). Have it open files and "
            "connections on first use, or put it in a file and give the path."
        ) from error


def texts_in(value: object) -> set[str]:
    """Return the strings and paths in all that `value_digest` hashes."""
    pickler = _StablePickler(io.BytesIO(), {})
    pickler.dump(value)
    return pickler.texts


def _digest(value: object, seen: dict[int, tuple[int, Any]]) -> str:
    stream = io.BytesIO()
    _StablePickler(stream, seen).dump(value)
    return hashlib.sha256(stream.getbuffer()).hexdigest()[:32]


class _StablePickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, seen: dict[int, tuple[int, Any]]) -> None:
        super().__init__(stream, protocol=4)
        self._seen = seen
        self.texts: set[str] = set()

    def persistent_id(self, value: object) -> object:
        """Return a stable stand-in to pickle for `value`, or None to pickle `value` itself."""
        if isinstance(value, str | PurePath):
            self.texts.add(str(value))
        if type(value) is str:  # Or else it would count which equal strings are one object.
            return value.encode("utf-8", "surrogatepass") + b"\0text"
        if isinstance(value, set | frozenset):
            return ["set", *sorted(_digest(item, dict(self._seen)) for item in value)]
        if isinstance(value, CodeType):
            return [getattr(value, name) for name in _CODE_FIELDS]
        if not isinstance(value, FunctionType | type) or _is_importable(value):
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = (len(self._seen), value)
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k not in _CLASS_BOOKKEEPING}
            return [value.__name__, value.__bases__, members]
        names = sorted(set(_global_names(value.__code__)) & value.__globals__.keys())
        used = {name: value.__globals__[name] for name in names}
        defaults = (value.__defaults__, value.__kwdefaults__)
        return [value.__name__, value.__code__, defaults, list(_closure(value)), used, vars(value)]


def _is_importable(value: FunctionType | type) -> bool:
    if value.__module__ == "builtins":
        return True
    found: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value and value.__module__ not in cloudpickle.list_registry_pickle_by_value()


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Its variable isn't set yet.
            yield cell.cell_contents
