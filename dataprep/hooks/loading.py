"""The user's hook, a file or a function: what the driver knows of it, and how workers load it."""

from __future__ import annotations

import functools
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from dataprep.hooks import signatures
from dataprep.hooks.fingerprints import code_digest
from dataprep.hooks.signatures import ANNOTATIONS, BATCH, DATA, STREAM, Signatures
from dataprep.options import ConvertOptions
from dataprep.runtime.userfile import Bundle, load_user_file
from dataprep.runtime.userfile.errors import hide_in_errors
from readers.base import digest

_FORMS = {STREAM: "stream", BATCH: "batch"}


class Hook(NamedTuple):
    """A loaded hook, whose function has the job's parameters bound.

    Attributes:
        annotations: The function's parameter of that name, if it has one.
        class_names: The names that the hook's file gives to the labels.
    """

    name: str
    function: Callable[..., Any]
    annotations: inspect.Parameter | None
    class_names: list[str] | None

    @property
    def form(self) -> str:
        return _FORMS.get(self.name, "data")


class HookSource(ABC):
    """A hook as it travels to the workers. `inputs` is "files", "samples", "rows" or "records"."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The file's or the function's name, for people."""

    @abstractmethod
    def digest(self) -> str:
        """Hash the hook's code, without its comments."""

    @abstractmethod
    def named_paths(self) -> dict[str, str]:
        """Return the paths that the hook's strings would name, by keys that hold anywhere."""

    @abstractmethod
    def _signatures(self) -> Signatures:
        """Return the hook functions' signatures without running the user's code."""

    @abstractmethod
    def _namespace(self) -> Mapping[str, Any]:
        """Return the hook functions and the names defined beside them. Only workers call this."""

    def form(self, inputs: str, options: ConvertOptions) -> str:
        """Return how the hook takes `inputs`: one by one ("data"), as a "batch" or a "stream"."""
        name = signatures.choose(self._signatures(), inputs, options.hook_params)
        return _FORMS.get(name or DATA, "data")

    def takes_files(self, options: ConvertOptions) -> bool:
        """Return True if the hook requires `(file_object, filename)`."""
        return signatures.takes_files(self._signatures(), options.hook_params)

    def load(self, inputs: str, options: ConvertOptions) -> Hook:
        namespace, params = self._namespace(), options.hook_params
        hide_in_errors(params)
        found = {n: _signature(f) for n in signatures.NAMES if callable(f := namespace.get(n))}
        if (name := signatures.choose(found, inputs, params)) is None:
            raise signatures.missing(str(namespace.get("__file__")), inputs, found)
        annotations = None
        if (signature := found[name]) is not None:
            if ANNOTATIONS not in params:
                annotations = signature.parameters.get(ANNOTATIONS)
            keywords = [*params, ANNOTATIONS] if annotations else list(params)
            signatures.check_call(signature, name, inputs, keywords)
        function = functools.partial(namespace[name], **params) if params else namespace[name]
        return Hook(name, function, annotations, _class_names(namespace.get("class_names")))


@dataclass
class HookFile(HookSource):
    """A hook in a Python file. Each worker runs the file once."""

    bundle: Bundle

    @property
    def name(self) -> str:
        return self.bundle.main

    def digest(self) -> str:
        return digest([code_digest(source) for source in self.bundle.code.values()])

    def named_paths(self) -> dict[str, str]:
        bundle = self.bundle
        home, texts = os.path.dirname(bundle.path), bundle.texts
        paths = {name: os.path.join(home, name) for name in texts | bundle.files.keys()}
        return paths | {os.path.join(".", text): text for text in texts}

    def _signatures(self) -> Signatures:
        code = self.bundle.code
        return signatures.read_signatures(code.pop(self.bundle.main), code.values())

    def _namespace(self) -> Mapping[str, Any]:
        return vars(self._module)

    @functools.cached_property
    def _module(self) -> ModuleType:
        return load_user_file(self.bundle.locate())


@dataclass
class HookFunction(HookSource):
    """A hook given from Python as a function. Its name tells its form."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return str(getattr(function, "__qualname__", type(function).__name__))

    def digest(self) -> str:
        from dataprep.hooks.digests import value_digest

        return value_digest(self.function)

    def named_paths(self) -> dict[str, str]:
        from dataprep.hooks.digests import texts_in

        return {text: text for text in texts_in(self.function) if "." in text or "/" in text}

    def _signatures(self) -> Signatures:
        return dict.fromkeys(self._namespace(), _signature(self.function))

    def _namespace(self) -> Mapping[str, Any]:
        named = self.function
        while isinstance(named, functools.partial):
            named = named.func
        name = getattr(named, "__name__", "")
        return {name if name in _FORMS else DATA: self.function}


def hook_source(hook: str | os.PathLike[str] | Callable[..., Any] | None) -> HookSource | None:
    if hook is None:
        return None
    return HookFunction(hook) if callable(hook) else HookFile(Bundle.of(hook))


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Some built-in functions don't tell.
        return None


def _class_names(value: object) -> list[str] | None:
    """Return `value` if it is a list of names. A variable of another type is not meant for us."""
    if not (isinstance(value, list | tuple) and value and all(isinstance(n, str) for n in value)):
        return None
    return list(map(str, value))
