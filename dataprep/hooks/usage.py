"""What users' code really used: the files that it opened, its modules, and the variables it read.

The record maps keys such as "file:labels.json" to digests, never to values. Python's audit events
show what is opened, and the stack shows on whose behalf. Files that C code opens, the answers of
`os.path.exists`, installed libraries, databases and services can't be seen.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import stat
import sys
from collections.abc import Iterable, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import xxhash

from dataprep.runtime.userfile import is_users_code
from dataprep.runtime.userfile.errors import OUR_PACKAGES, hide_in_errors
from readers.io import storage
from readers.io.stamps import stamp_of

# Values that aren't digests. A file that the code writes is its output, so it may change freely.
MISSING, WRITTEN, VARIED, UNSEEN = "missing", "written", "varied", "unseen"

_HERE = "<here>"  # Stands for the folder of the user's file, which differs between machines.
_MOST_BYTES_HASHED = 256 << 20
_SYSTEM = ("/dev/", "/proc/", "/sys/", "/etc/ssl/", "/usr/share/", "/usr/lib/")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_UNSEEN_EVENTS = {
    "socket.connect": "the network",
    "sqlite3.connect": "a database",
    "subprocess.Popen": "other programs",
    "os.system": "other programs",
}
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", *_UNSEEN_EVENTS})
# What these open or read is not the user's doing, even with the user's frames further down.
_NOT_ON_BEHALF = (
    "<frozen importlib",
    *(f"{Path(__file__).resolve().parents[2] / name}/" for name in ("dataprep", "trainer", "jobs")),
)

_active: list[Recorder] = []
_environment: dict[str, str] = {}  # As it was before the user's code could set anything.


class Recorder:
    """Records what user code reads anywhere in this process, until `stop` is called."""

    def __init__(self, folder: str | None, all_modules: bool) -> None:
        self.folder = folder
        self._used: dict[str, str] = {}
        self._stamps: dict[str, int] = {}
        self._modules: set[str] = set() if all_modules else set(sys.modules)
        self._given = 0
        self._changed: set[str] = set()

    def collect(self, repeated: int | None = None) -> dict[str, str]:
        """Return all entries, or only the first `repeated` and those new since the last call."""
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            if path := _users_module_file(name):
                self._used[f"module:{name}"] = _file_digest(path)
        used = self._used.copy()
        if repeated is not None and len(used) > repeated:
            keys = list(used)
            used = {k: used[k] for k in (*keys[:repeated], *keys[self._given :], *self._changed)}
            self._given = len(keys)
            self._changed.clear()
        return used

    def stop(self) -> None:
        _active.remove(self)

    def note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _UNSEEN_EVENTS:
            self._used[f"unseen:{_UNSEEN_EVENTS[event]}"] = UNSEEN
        elif not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0] or ".")
            if not path.startswith(_SYSTEM) and _is_users_file(path):
                kind = "file" if event == "open" else "folder"
                self._note_path(kind, path, kind == "file" and bool(arguments[2] & _WRITING))

    def note_variable(self, name: str) -> None:
        if (key := f"variable:{name}") not in self._used:
            self._used[key] = _variable_digest(name)
            hide_in_errors({f"${name}": _environment.get(name)})

    def _note_path(self, kind: str, path: str, writing: bool) -> None:
        name = os.path.normpath(path)
        if self.folder and name.startswith(f"{self.folder}/"):
            name = _HERE + name.removeprefix(self.folder)
        key = f"{kind}:{name}"
        if (before := self._used.get(key)) == WRITTEN:
            return
        stamp = _stamp(path)
        if writing or self._stamps.get(key) != stamp:
            self._stamps[key] = stamp
            now = WRITTEN if writing else path_digest(kind, path)
            self._used[key] = _merged(before or now, now)
            self._changed.add(key)


def start(folder: str | os.PathLike[str] | None = None, *, all_modules: bool = False) -> Recorder:
    """Begin recording. `folder` is that of the user's file.

    With `all_modules`, the user's modules that are imported already count too.
    """
    _install()
    _environment.clear()
    _environment.update(os.environ)
    _active.append(Recorder(os.fspath(folder) if folder else None, all_modules))
    return _active[-1]


def so_far() -> dict[str, str]:
    """Return all entries of the current record, in the order of first use."""
    return _active[-1].collect() if _active else {}


def adopt(used: Mapping[str, str]) -> None:
    """Record what another process used on this one's behalf."""
    for recorder in _active:
        merge(recorder._used, used)


def merge(into: dict[str, str], used: Mapping[str, str]) -> None:
    """Add the record `used` to `into`. A key with two different digests becomes `VARIED`."""
    for key, value in used.items():
        into[key] = _merged(into.get(key, value), value)


def _merged(before: str, now: str) -> str:
    return WRITTEN if WRITTEN in (before, now) else now if before == now else VARIED


def changed_keys(used: Mapping[str, str], folder: str | os.PathLike[str] | None) -> list[str]:
    """Return the keys of `used` whose file, module or variable has another digest now."""
    if not _active:
        _environment.clear()
        _environment.update(os.environ)
    home = os.fspath(folder or "")
    return [
        key
        for key, value in used.items()
        if value not in (WRITTEN, UNSEEN) and _digest_now(key, home) != value
    ]


def describe(key: str) -> str:
    kind, _, name = key.partition(":")
    return f"{kind} {name.removeprefix(f'{_HERE}/')}"


def _users_module_file(name: str) -> str | None:
    """Return the file of the imported module `name`, if it is the user's own and importable."""
    module = sys.modules.get(name)
    # Asking a lazy module for an attribute would import it.
    path = vars(module).get("__file__") if type(module) is ModuleType else None
    top = name.partition(".")[0]
    if top in (*OUR_PACKAGES, "__main__", "__mp_main__") or top.startswith("dataprep_user_"):
        return None
    return path if isinstance(path, str) and os.path.isfile(path) and _is_users_file(path) else None


def _file_digest(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type,unused-ignore]


def _digest_now(key: str, folder: str) -> str:
    kind, _, name = key.partition(":")
    if kind == "variable":
        return _variable_digest(name)
    if kind == "module":
        spec = _find_module(name, [folder, *sys.path] if folder else sys.path)
        return path_digest("file", spec.origin) if spec and spec.origin else MISSING
    return path_digest(kind, name.replace(_HERE, folder, 1) if name.startswith(_HERE) else name)


def path_digest(kind: str, path: str) -> str:
    try:
        if kind == "folder":
            names = sorted(name for name in os.listdir(os.fsencode(path)) if name != b"__pycache__")
            return xxhash.xxh3_128_hexdigest(b"/".join(names))
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would take its data.
            return UNSEEN
        return _file_digest(path) if status.st_size <= _MOST_BYTES_HASHED else str(_stamp(path))
    except (OSError, ValueError):
        return MISSING


def _stamp(path: str) -> int:
    try:
        return stamp_of(storage.FileInfo(os.path.abspath(path), 0, ""))
    except (OSError, ValueError):
        return 0


def _variable_digest(name: str) -> str:
    """Hash an environment variable slowly, salted with its name, since it may be a password."""
    if (value := _environment.get(name)) is None:
        return MISSING
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), 10_000, 12).hex()


def _find_module(name: str, path: Iterable[str]) -> ModuleSpec | None:
    """Find the module `name` as `import` would, but without running its packages."""
    top, *below = name.split(".")
    importlib.invalidate_caches()
    spec = PathFinder.find_spec(top, list(path))
    with contextlib.suppress(ImportError, ValueError):
        spec = spec or importlib.util.find_spec(top)  # An editable install has its own finder.
    for part in below:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec


def _is_users_file(path: str) -> bool:
    return is_users_code(path) and "-packages/" not in path


@functools.cache
def _whose(filename: str) -> str:
    if filename.startswith(_NOT_ON_BEHALF):
        return "ours"
    if _is_users_file(filename):
        return "user"
    is_standard = filename.startswith(("<frozen", os.path.dirname(os.__file__)))
    return "standard" if is_standard and "-packages/" not in filename else "library"


def _is_for_user(frame: FrameType | None, through: tuple[str, ...]) -> bool:
    """Return True if user code made the call in `frame`, directly or `through` such code."""
    while frame is not None and _whose(frame.f_code.co_filename) in through:
        frame = frame.f_back
    return frame is not None and _whose(frame.f_code.co_filename) == "user"


@functools.cache
def _install() -> None:
    """Install the audit hook. It can't be removed, so one serves all recorders."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _active:
            caller = sys._getframe().f_back
            if _is_for_user(caller, ("standard", "library")):
                for recorder in _active:
                    recorder.note_event(event, arguments)

    # Reading a variable raises no event. Libraries read many that change no result, such as a
    # session's token, so only the user's own readings count.
    def get_variable(environ: Any, name: Any) -> Any:
        if _active and _is_for_user(sys._getframe(1), ("standard",)):
            for recorder in _active:
                recorder.note_variable(os.fsdecode(name))
        return plain_get(environ, name)

    plain_get = type(os.environ).__getitem__
    type(os.environ).__getitem__ = get_variable  # type: ignore[method-assign,assignment,unused-ignore]
    sys.addaudithook(audit)
