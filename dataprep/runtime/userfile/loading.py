"""Runs a user's file as a module that can import its siblings.

Python has one module for each name, so the names belong to the file that was loaded last.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from importlib import machinery
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from dataprep.runtime.userfile.elasticdl import elasticdl_imports
from dataprep.runtime.userfile.errors import OUR_PACKAGES, is_users_code, user_error
from readers.errors import DataprepError
from readers.io import owned

ZOO = "model_zoo"
# Closing this takes back what the last file added to `sys.path` and `sys.modules`.
_last_file = contextlib.ExitStack()


def load_user_file(path: str | os.PathLike[str], zoo: str | None = None) -> ModuleType:
    """Run the file, and the siblings that it imports, as they are now.

    `zoo` is the folder that it can import as `model_zoo`.
    """
    file = existing_file(path)
    # Once imported, ours can't be hidden by a sibling with the same common name.
    for package in OUR_PACKAGES:
        importlib.import_module(package)
    _last_file.close()
    _offer_siblings(file.parent)
    name = f"dataprep_user_{file.stem}"
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with elasticdl_imports():
            if folder := zoo_of(file, zoo):
                _offer_zoo(folder)
            # Cached bytecode would hide an edit made within the same second.
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        what = f"{file} can't be loaded"
        missing = (getattr(error, "name", None) or "").partition(".")[0]
        if isinstance(error, ImportError) and missing in OUR_PACKAGES:
            what += f" ({missing!r} means dataprep's package: rename a sibling of that name)"
        raise user_error(what, error) from error
    return module


def existing_file(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise DataprepError(f"{file}: no such Python file. Check the path.")
    return file


def zoo_of(file: Path, given: str | None) -> Path | None:
    """Return the folder that `file` imports as `model_zoo`: `given`, or a parent of that name."""
    return Path(given) if given else next((one for one in file.parents if one.name == ZOO), None)


def _offer_zoo(folder: Path) -> None:
    def withdraw() -> None:
        for name in [name for name in sys.modules if name.partition(".")[0] == ZOO]:
            _forget(name)

    withdraw()
    _last_file.callback(withdraw)
    init = folder / "__init__.py"
    spec = importlib.util.spec_from_file_location(
        ZOO, init, submodule_search_locations=[str(folder)]
    )
    assert spec is not None and spec.loader is not None
    sys.modules[ZOO] = importlib.util.module_from_spec(spec)
    if init.is_file():
        spec.loader.exec_module(sys.modules[ZOO])


def _forget(name: str) -> None:
    """Make the next import read the module's source, even after an edit within the second."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        module = sys.modules.pop(name)
        if module.__cached__ != module.__file__:  # A module may come as bytecode alone.
            owned.remove_files(os.path.dirname(module.__cached__), [Path(module.__cached__).name])


class _SourceOnlyLoader(SourceFileLoader):
    """Ignores cached bytecode, which would hide an edit made within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        if self.is_package(fullname):
            _import_from_source(os.path.dirname(self.path))
        return self.source_to_code(self.get_data(self.path), self.path)


def _import_from_source(folder: str) -> None:
    """Have the folder's modules and packages compiled anew, until the next file is loaded."""
    sys.path_importer_cache[folder] = machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceOnlyLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
    _last_file.callback(sys.path_importer_cache.pop, folder, None)


def _offer_siblings(folder: Path) -> None:
    """Make `import x` give the folder's `x`, even if the caller has imported another `x`."""
    homes = _homes_of_users_modules()
    hidden = {
        name: sys.modules.pop(name)
        for name, home in homes.items()
        if home != folder and _has_module(folder, name.partition(".")[0])
    }
    sys.path.insert(0, entry := str(folder))
    _import_from_source(entry)
    importlib.invalidate_caches()

    @_last_file.callback
    def withdraw() -> None:
        for name, home in _homes_of_users_modules().items():
            if home == folder and homes.get(name) != folder:
                _forget(name)
        sys.modules.update(hidden)
        if entry in sys.path:
            sys.path.remove(entry)


def _homes_of_users_modules() -> dict[str, Path]:
    """Map each imported module of the user's to the folder that it was imported from."""
    homes = {}
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute would import it.
        spec = vars(module).get("__spec__") if type(module) is ModuleType else None
        if spec is None or name.partition(".")[0] in (*OUR_PACKAGES, "__main__"):
            continue
        place = next(iter(spec.submodule_search_locations or ()), spec.origin)
        if place and os.path.isabs(place) and is_users_code(place) and _is_named(place, name):
            homes[name] = Path(place).parents[name.count(".")]
    return homes


def _is_named(place: str, name: str) -> bool:
    parts = name.split(".")
    return [part.partition(".")[0] for part in Path(place).parts[-len(parts) :]] == parts


def _has_module(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))
