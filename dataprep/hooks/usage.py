"""What users' code really used: its files, modules, packages and environment variables.

The record maps keys such as "file:labels.json" to fingerprints, never to values. `watching` sees
the uses. Files that C code opens, services, and what other programs read can't be seen.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from dataprep.hooks import watching
from dataprep.hooks.fingerprints import (
    MISSING,
    UNSEEN,
    find_module,
    package_version,
    path_digest,
    path_stamp,
)
from dataprep.hooks.watching import PROGRAM_EVENTS, Cause
from dataprep.runtime.userfile import is_users_code
from dataprep.runtime.userfile.errors import OUR_PACKAGES, hide_in_errors
from readers.errors import UsageError

# Values that aren't digests. A file that the code writes is its output, so it may change freely.
WRITTEN, VARIED = "written", "varied"

_HERE = "<here>"  # Stands for the folder of the user's file, which differs between machines.
_SYSTEM = ("/dev/", "/proc/", "/sys/", "/etc/ssl/", "/usr/share/", "/usr/lib/")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_UNSEEN_EVENTS = {"socket.connect": "the network"} | dict.fromkeys(PROGRAM_EVENTS, "other programs")
_READS = {"open": "file", "os.listdir": "folder", "os.scandir": "folder"}
_FILE_CLOCK_LAG_NS = 20_000_000  # Files get their times from a coarser clock.

_active: list[Recorder] = []
_environment: dict[str, str] = {}  # As it was before the user's code could set anything.


class Recorder:
    """Records the files, folders and variables that user code reads, and its own modules."""

    _module_kind = "file"

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self._used: dict[str, str] = {}
        self._stamps: dict[str, object] = {}
        self._modules = set(sys.modules)
        self._given = 0
        self._changed: set[str] = set()

    def collect(self, repeated: int | None = None) -> dict[str, str]:
        """Return all entries, or only the first `repeated` and those new since the last call."""
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            if (path := _module_file(name)) and self._is_own_module(name, path):
                self._used[f"module:{name}"] = path_digest(self._module_kind, path)
        used = self._used.copy()
        if repeated is not None and len(used) > repeated:
            keys = list(used)
            used = {k: used[k] for k in (*keys[:repeated], *keys[self._given :], *self._changed)}
            self._given = len(keys)
            self._changed.clear()
        return used

    def stop(self) -> None:
        _active.remove(self)
        watching.listeners.remove(self.note_event)

    def note_event(self, event: str, arguments: tuple[Any, ...], cause: Cause = Cause.USER) -> None:
        if cause is Cause.USER:
            self._note_use(event, arguments)

    def _note_use(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _UNSEEN_EVENTS:
            self._used[f"unseen:{_UNSEEN_EVENTS[event]}"] = UNSEEN
        elif event == "variable":
            name = os.fsdecode(arguments[0])
            if (key := f"variable:{name}") not in self._used:
                self._used[key] = _variable_digest(name)
                hide_in_errors({f"${name}": _environment.get(name)})
        elif event in _READS and (path := _users_path(arguments[0] or ".")):
            self._note_path(_READS[event], path, event == "open" and bool(arguments[2] & _WRITING))

    def _is_own_module(self, name: str, path: str) -> bool:
        return is_users_code(path)

    def _key(self, kind: str, path: str) -> str:
        if self.folder and path.startswith(f"{self.folder}/"):
            path = _HERE + path.removeprefix(self.folder)
        return f"{kind}:{path}"

    def _note_path(self, kind: str, path: str, writing: bool) -> None:
        if (before := self._used.get(key := self._key(kind, path))) == WRITTEN:
            return
        stamp = (
            kind != "path" and path_stamp(path),
            kind == "database" and path_stamp(f"{path}-wal"),
        )
        if writing or self._stamps.get(key) != stamp:
            self._stamps[key] = stamp
            now = WRITTEN if writing else path_digest(kind, path)
            self._used[key] = _merged(before or now, now)
            self._changed.add(key)


class HookRecorder(Recorder):
    """Records all that a hook uses in a worker, also through libraries and threads.

    That adds the paths whose existence it tests, SQLite's files and the installed packages that it
    imports. Temporary files are left out.
    """

    _module_kind = "module"

    def __init__(self, folder: str | None) -> None:
        super().__init__(folder)
        self._modules.clear()
        self._imported: set[str] = set()
        self._unversioned: set[str] = set()
        self._temporary: set[str] = set()
        self._temporary_folder, self._began = f"{tempfile.gettempdir()}/", time.time_ns()
        self._first_program: int | None = None

    def collect(self, repeated: int | None = None) -> dict[str, str]:
        for name in sorted(self._imported - self._unversioned):
            if (key := f"package:{name}") in self._used or name not in sys.modules:
                continue
            path = _module_file(name)
            version = MISSING if path and is_users_code(path) else package_version(name, sys.path)
            if version != MISSING:
                self._used[key] = version
            else:  # Its files must tell.
                self._unversioned.add(name)
                self._modules -= {one for one in self._modules if one.partition(".")[0] == name}
        return super().collect(repeated)

    def _is_own_module(self, name: str, path: str) -> bool:
        return is_users_code(path) or name.partition(".")[0] in self._unversioned

    def note_event(self, event: str, arguments: tuple[Any, ...], cause: Cause = Cause.USER) -> None:
        if event == "import":
            self._imported.add(arguments[0])
        elif event.startswith("tempfile."):
            self._temporary.add(os.fsdecode(arguments[0]))
        elif event == "stat":
            # A library that is being imported looks for tools and devices all over the machine.
            path = cause is not Cause.IMPORT and _users_path(arguments[0])
            if path and self._key("path", path) not in self._used:
                self._note_path("path", path, False)
        elif event == "sqlite3.connect":
            name = os.fsdecode(arguments[0])
            name = unquote(urlsplit(name).path) if name.startswith("file:") else name
            if name not in ("", ":memory:") and (path := _users_path(name)):
                self._note_path("database", path, False)
        elif event in ("os.mkdir", "os.remove", "os.rmdir", "os.rename"):
            self._note_change(event, arguments)
        elif cause is not Cause.IMPORT or event == "open":
            if event in PROGRAM_EVENTS:
                self._first_program = self._first_program or time.time_ns() - _FILE_CLOCK_LAG_NS
            self._note_use(event, arguments)

    def _note_change(self, event: str, arguments: tuple[Any, ...]) -> None:
        if arguments[-1] not in (-1, None):  # The name is relative to an open folder.
            return
        for path in filter(None, map(_users_path, arguments[: 1 + (event == "os.rename")])):
            self._note_path("path" if event == "os.mkdir" else "file", path, True)
            if event in ("os.remove", "os.rmdir"):
                self._temporary.discard(path)

    def _note_path(self, kind: str, path: str, writing: bool) -> None:
        if self._temporary and not self._temporary.isdisjoint(_with_parents(path)):
            return
        if kind != "folder" and self._key(kind, path) not in self._used:
            # Another program, or C code, may have written the file for the hook to read.
            if path.startswith(self._temporary_folder) and _changed_since(path, self._began):
                if not writing:
                    return
            elif self._first_program and _changed_since(path, self._first_program):
                writing = True
        super()._note_path(kind, path, writing)
        if writing and self._key("path", path) in self._used:
            super()._note_path("path", path, writing)


def _with_parents(path: str) -> itertools.accumulate[str]:
    return itertools.accumulate(os.path.abspath(path).split("/"), "{}/{}".format)


def _changed_since(path: str, nanoseconds: int) -> bool:
    try:
        return os.stat(path).st_ctime_ns >= nanoseconds
    except (OSError, ValueError):
        return False


def start(folder: str | os.PathLike[str] | None = None, *, for_hook: bool = False) -> Recorder:
    """Begin recording. `folder` is that of the user's file."""
    watching.watch_files()
    if for_hook:
        watching.watch_whole_process()
    _environment.clear()
    _environment.update(os.environ)
    recorder = (HookRecorder if for_hook else Recorder)(os.fspath(folder) if folder else None)
    _active.append(recorder)
    watching.listen(recorder.note_event)
    return recorder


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
    """Return the keys of `used` whose fingerprints have changed."""
    if not _active:
        _environment.clear()
        _environment.update(os.environ)
    importlib.invalidate_caches()
    home = os.fspath(folder or "")
    return [
        key
        for key, value in used.items()
        if value not in (WRITTEN, UNSEEN) and _digest_now(key, home) != value
    ]


@contextlib.contextmanager
def missed_variables() -> Iterator[dict[str, str]]:
    """Record only the variables that user code looks for in vain, for `check_variables`."""
    missed: dict[str, str] = {}

    def note(event: str, arguments: tuple[Any, ...], cause: Cause = Cause.USER) -> None:
        if event == "variable" and (name := os.fsdecode(arguments[0])) not in names:
            missed[f"variable:{name}"] = MISSING

    names = set(os.environ)
    watching.watch_files()
    watching.listen(note)
    try:
        yield missed
    finally:
        watching.listeners.remove(note)


def check_variables(used: Mapping[str, str]) -> None:
    """Refuse a hook that missed, on another machine, a variable that is set on this one."""
    for key, found in used.items():
        kind, _, name = key.partition(":")
        if kind == "variable" and found == MISSING and name in os.environ:
            raise UsageError(
                f"The hook reads the variable {name}, which is set here, but not on Spark's "
                f"executors. Give its value in --hook-params, set spark.executorEnv.{name}, or "
                "unset it here."
            )


def describe(key: str) -> str:
    kind, _, name = key.partition(":")
    return f"{kind} {name.removeprefix(f'{_HERE}/')}"


def _module_file(name: str) -> str | None:
    """Return the file of the imported module `name`, if it is importable and not ours."""
    module = sys.modules.get(name)
    # Asking a lazy module for an attribute would import it.
    path = vars(module).get("__file__") if type(module) is ModuleType else None
    top = name.partition(".")[0]
    if top in (*OUR_PACKAGES, "__main__", "__mp_main__") or top.startswith("dataprep_user_"):
        return None
    return path if isinstance(path, str) and os.path.isfile(path) else None


def _users_path(given: object) -> str | None:
    """Return a call's path in its plainest form, unless it is the system's or a library's."""
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    path = os.path.normpath(os.fsdecode(given))
    is_systems = path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")
    return path if is_users_code(path) and not is_systems else None


def _digest_now(key: str, folder: str) -> str:
    kind, _, name = key.partition(":")
    search = [folder, *sys.path] if folder else sys.path
    if kind == "variable":
        return _variable_digest(name)
    if kind == "package":
        return package_version(name, search)
    if kind == "module":
        spec = find_module(name, search)
        return path_digest(kind, spec.origin) if spec and spec.origin else MISSING
    return path_digest(kind, name.replace(_HERE, folder, 1) if name.startswith(_HERE) else name)


def _variable_digest(name: str) -> str:
    """Hash an environment variable slowly, salted with its name, since it may be a password."""
    if (value := _environment.get(name)) is None:
        return MISSING
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), 10_000, 12).hex()
