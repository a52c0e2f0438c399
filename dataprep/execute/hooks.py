"""The user's hook: how it travels to workers, and which of its forms a source needs."""

from __future__ import annotations

import atexit
import functools
import hashlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataprep.runtime.userfile import Bundle, load_user_file
from readers.errors import DataprepError

# For each kind of input: the functions that may take it, the first one found being used.
_NAMES = {
    "files": ("prepare_data_for_a_single_file", "prepare_data"),
    "samples": ("prepare_data",),
    "rows": ("prepare_batch", "prepare_data"),
    "records": ("prepare_data",),
}
_PARAMETERS = {
    "files": ("file_object", "filename"),
    "samples": ("sample",),
    "rows": ("row",),
    "records": ("record",),
}


class Hook(NamedTuple):
    name: str
    function: Callable[..., Any]

    @property
    def takes_batches(self) -> bool:
        return self.name == "prepare_batch"


@dataclass(frozen=True)
class HookFile:
    """A hook in a Python file. Only workers run the file: it may be slow to import."""

    path: str
    bundle: Bundle
    working_folder: str

    def digest(self) -> str:
        return self.bundle.code_digest()

    def load(self, inputs: str) -> Hook:
        module = load_user_file(self._here())
        for name in _NAMES[inputs]:
            if callable(function := getattr(module, name, None)):
                return _checked(Hook(name, function), inputs)
        raise DataprepError(
            f"{self.path} has no hook for {inputs}. "
            f"Define prepare_data({', '.join(_PARAMETERS[inputs])}) in it."
        )

    def _here(self) -> str | os.PathLike[str]:
        """The file itself, or our copy where it is out of reach or was edited during the job."""
        if os.path.isfile(self.path) and Bundle.of(self.path).code_digest() == self.digest():
            if os.path.isdir(self.working_folder):
                os.chdir(self.working_folder)
            return self.path
        folder = tempfile.mkdtemp(prefix="dataprep-hook-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.chdir(folder)
        return self.bundle.unpack(folder)


@dataclass(frozen=True)
class HookFunction:
    """A hook given from Python as a function."""

    function: Callable[..., Any]

    def digest(self) -> str:
        import cloudpickle

        try:
            state = cloudpickle.dumps(self.function)
        except Exception as error:
            raise DataprepError(
                f"The hook can't be sent to workers ({error}). Have it open files and "
                "connections on first use, or put it in a file and give the path."
            ) from error
        # A function that can be imported is pickled as its name alone, so its file counts too.
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        if code is not None and os.path.isfile(code.co_filename):
            state += Bundle.of(code.co_filename).code_digest().encode()
        return hashlib.sha256(state).hexdigest()[:32]

    def load(self, inputs: str) -> Hook:
        named = (
            self.function.func if isinstance(self.function, functools.partial) else self.function
        )
        batched = getattr(named, "__name__", "") == "prepare_batch"
        if batched and inputs != "rows":
            raise DataprepError(f"prepare_batch takes tables. For {inputs}, write prepare_data.")
        return _checked(Hook("prepare_batch" if batched else "prepare_data", self.function), inputs)


HookSource = HookFile | HookFunction


def hook_source(hook: str | os.PathLike[str] | Callable[..., Any] | None) -> HookSource | None:
    if hook is None:
        return None
    if callable(hook):
        return HookFunction(hook)
    return HookFile(os.path.abspath(os.path.expanduser(hook)), Bundle.of(hook), os.getcwd())


def _checked(hook: Hook, inputs: str) -> Hook:
    parameters = ("batch",) if hook.takes_batches else _PARAMETERS[inputs]
    try:
        inspect.signature(hook.function).bind(*parameters)
    except TypeError:
        raise DataprepError(
            f"The source gives {inputs}, so the hook must be {hook.name}({', '.join(parameters)}); "
            f"it is {hook.name}{inspect.signature(hook.function)}."
        ) from None
    except ValueError:  # Some built-in functions don't tell their signature.
        pass
    return hook
