"""Sees what this process opens, tests and imports, and tells on whose behalf it does.

Python raises audit events for files, folders, databases and programs. It raises none when a path's
existence is tested, a variable is read, a thread starts or a loaded module is imported again, so
those functions are wrapped. None of this can be undone, so it is done once for all listeners.
"""

from __future__ import annotations

import builtins
import enum
import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

from dataprep.runtime.userfile import is_users_code
from dataprep.runtime.userfile.errors import OUR_PACKAGES

F = TypeVar("F", bound=Callable[..., Any])

PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork")
_EVENTS = frozenset(
    {
        *("open", "os.listdir", "os.scandir", "sqlite3.connect", "socket.connect"),
        *("os.mkdir", "os.remove", "os.rmdir", "os.rename", "tempfile.mkstemp", "tempfile.mkdtemp"),
        *PROGRAM_EVENTS,
    }
)
_STANDARD = os.path.dirname(os.__file__)
# What these read decides no record: our own work, source lines for a traceback, lists of plugins.
_NOT_ON_BEHALF = (
    *(f"{Path(__file__).resolve().parents[2] / name}/" for name in ("dataprep", "trainer", "jobs")),
    *(f"{_STANDARD}/{name}" for name in ("linecache.py", "inspect.py", "importlib/metadata/")),
)
_STORES = f"{Path(__file__).resolve().parents[2]}/readers/io/"
_NOT_INSTALLED = frozenset({*sys.stdlib_module_names, *OUR_PACKAGES, "__main__", "cloudpickle"})


class Cause(enum.Enum):
    """How an event came of the user's code."""

    USER = "a call in the user's own code"
    HOOK = "a library that is the hook itself, or a thread that the hook started"
    IMPORT = "a library that the hook is importing"


# Each gets the event, its arguments and its cause. Ours are "stat", "variable" and "import".
Listener = Callable[[str, tuple[Any, ...], Cause], None]
listeners: list[Listener] = []
# Importing TensorFlow runs 37,000 import statements, on stacks too deep to walk for each one.
_known_imports: set[str] = set()
_hook_callers: set[CodeType] = set()
_hook_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def listen(listener: Listener) -> None:
    """Tell `listener` of all events from now on, and of each package's next import."""
    listeners.append(listener)
    _known_imports.clear()


def calls_hook(function: F) -> F:
    """Mark a function of ours, so that what it calls directly counts as the user's code."""
    _hook_callers.add(function.__code__)
    return function


@functools.cache
def _whose(filename: str) -> str:
    if filename == __file__:
        return "standard"
    if filename.startswith("<frozen importlib"):
        return "import"
    if filename.startswith(_NOT_ON_BEHALF):
        return "ours"
    if filename.startswith(_STORES):
        return "store"
    if is_users_code(filename):
        return "user"
    is_standard = filename.startswith(("<frozen", _STANDARD)) and "-packages/" not in filename
    return "standard" if is_standard else "library"


def _find_cause(frame: FrameType | None) -> Cause | None:
    """Return how the call in `frame` came of the user's code, or None if it didn't."""
    cause, is_importing = None, False
    while frame is not None:
        whose = _whose(frame.f_code.co_filename)
        if cause is None and (whose == "user" or frame.f_code in _hook_callers):
            cause = Cause.IMPORT if is_importing else Cause.USER if whose == "user" else Cause.HOOK
        if whose == "ours":
            return cause
        if whose == "store":  # A file system that the user wrote works for whoever called it.
            cause = None
        is_importing |= whose == "import"
        frame = frame.f_back
    if cause is None and threading.current_thread() in _hook_threads:
        return Cause.IMPORT if is_importing else Cause.HOOK
    return cause


def _tell(event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    if cause := _find_cause(caller):
        if event == "import":
            _known_imports.add(arguments[0])
        for listener in listeners:
            listener(event, arguments, cause)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not listeners:
        return
    caller = sys._getframe().f_back
    if caller is None or _whose(caller.f_code.co_filename) != "import":
        _tell(event, arguments, caller)


@functools.cache
def watch_files() -> None:
    """Tell the listeners of the files that user code opens, and of the variables that it reads."""
    plain_get = type(os.environ).__getitem__

    # Libraries read many variables that change no result, such as a session's token.
    def get_variable(environ: Any, name: Any) -> Any:
        frame = sys._getframe().f_back if listeners else None
        while frame is not None and _whose(frame.f_code.co_filename) == "standard":
            frame = frame.f_back
        if frame is not None and _whose(frame.f_code.co_filename) == "user":
            _tell("variable", (name,), frame)
        return plain_get(environ, name)

    type(os.environ).__getitem__ = get_variable  # type: ignore[method-assign,assignment,unused-ignore]
    sys.addaudithook(_audit)


@functools.cache
def watch_whole_process() -> None:
    """Tell the listeners also of the paths that user code tests, its imports and its threads."""
    for name in ("stat", "lstat", "access"):
        setattr(os, name, watched := _watch_test(plain := getattr(os, name)))
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            able.update([watched] if plain in able else [])
    for owner, name in ((builtins, "__import__"), (importlib, "import_module")):
        setattr(owner, name, _watch_import(getattr(owner, name)))
    plain_start = threading.Thread.start

    @functools.wraps(plain_start)
    def start(self: threading.Thread) -> None:
        if listeners and _find_cause(sys._getframe().f_back):
            _hook_threads.add(self)
        plain_start(self)

    threading.Thread.start = start  # type: ignore[method-assign]


def _watch_test(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def watched(path: Any, *arguments: Any, **options: Any) -> Any:
        if listeners and options.get("dir_fd") is None:
            _tell("stat", (path,), sys._getframe().f_back)
        return plain(path, *arguments, **options)

    return watched


def _watch_import(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def watched(name: str, *arguments: Any, **options: Any) -> Any:
        is_relative = arguments[3] if len(arguments) > 3 else options.get("level")
        top = name.partition(".")[0]
        if listeners and not (is_relative or top in _NOT_INSTALLED or top in _known_imports):
            _tell("import", (top,), sys._getframe().f_back)
        return plain(name, *arguments, **options)

    return watched
