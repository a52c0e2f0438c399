"""The user's Python file: loading it, carrying it to other machines, and showing its errors."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from readers.errors import DataprepError

_OUR_PACKAGES = ("readers", "dataprep", "trainer", "jobs")
_ROOT = Path(__file__).resolve().parents[2]
_NOT_THE_USERS = (
    "<frozen",
    *(f"{_ROOT / package}{os.sep}" for package in _OUR_PACKAGES),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
MAX_SHIPPED_FILE_BYTES = 64 << 20


class UserCodeError(DataprepError):
    """The user's own code raised. The message holds their frames and none of ours."""


def user_error(what: str, error: BaseException) -> UserCodeError:
    """The error to raise when user code failed. `what` reads like "prepare_data failed on x"."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    lines = traceback.format_list(theirs) + traceback.format_exception_only(error)
    return UserCodeError(f"{what}:\n{''.join(lines).rstrip()}")


def load_user_file(path: str | os.PathLike[str]) -> ModuleType:
    """Run the file as a module that can import its siblings."""
    file = _existing(path)
    # Once imported, ours can't be hidden by a sibling with the same common name.
    for package in _OUR_PACKAGES:
        importlib.import_module(package)
    _put_first_on_path(file.parent)
    name = f"dataprep_user_{file.stem}"
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Cached bytecode would hide an edit made within the same second.
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        what = f"{file} can't be loaded"
        missing = (getattr(error, "name", None) or "").partition(".")[0]
        if isinstance(error, ImportError) and missing in _OUR_PACKAGES:
            what += f" ({missing!r} means dataprep's package: rename a sibling of that name)"
        raise user_error(what, error) from error
    return module


def _put_first_on_path(folder: Path) -> None:
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _existing(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise DataprepError(f"{file}: no such Python file. Check the path.")
    return file


@dataclass(frozen=True)
class Bundle:
    """The user's file with the siblings that it imports or names in a string, by relative path."""

    main: str
    files: dict[str, bytes]

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Bundle:
        main = _existing(path)
        files: dict[str, bytes] = {}
        waiting = [main]
        while waiting:
            file = waiting.pop()
            name = file.relative_to(main.parent).as_posix()
            if name not in files:
                files[name] = file.read_bytes()
                if file == main or file.suffix == ".py":
                    waiting += _mentioned(files[name], {main.parent, file.parent})
        return cls(main.name, files)

    def code_digest(self) -> str:
        """A hash of the code alone: a hook may well write to a log file that it names."""
        code = (self.files[n] for n in sorted(self.files) if n == self.main or n.endswith(".py"))
        return hashlib.sha256(b"\0".join(code)).hexdigest()[:32]

    def unpack(self, folder: str | os.PathLike[str]) -> Path:
        """Write the files under `folder`, and give the main one's path."""
        for name, content in self.files.items():
            target = Path(folder, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        return Path(folder, self.main)


def _mentioned(source: bytes, folders: set[Path]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # Loading the file reports it, with the line.
        return
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    imports = {n.name for n in nodes if isinstance(n, ast.alias)}
    imports |= {n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module}
    for folder in folders:
        for text in texts | imports:
            top = text.partition(".")[0]
            if top.isidentifier() and top not in _OUR_PACKAGES:
                if os.path.isfile(folder / f"{top}.py"):
                    yield folder / f"{top}.py"
                elif text in imports or os.path.isfile(folder / top / "__init__.py"):
                    yield from (folder / top).rglob("*.py")
        for text in texts:
            file = folder / text
            inside = not os.path.isabs(text) and not any(p[0] == "." for p in Path(text).parts)
            if inside and os.path.isfile(file) and file.stat().st_size <= MAX_SHIPPED_FILE_BYTES:
                yield file
