"""The file or folder that a table goes to. Each is checked before the work, and again after it."""

from __future__ import annotations

import os
from collections.abc import Mapping

from dataprep import migrations
from readers.datasets.manifest import has_manifest
from readers.errors import OutputExistsError
from readers.io import owned, storage
from readers.io.drafts import Draft

SUCCESS = "_SUCCESS"
_RECORD = ".dataprep-export"


class OutputFile:
    """One file that the user named. With `overwrite`, it replaces a file of that name."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        self.path, self._overwrite = _follow_link(path), overwrite
        self._check_free()

    def new_draft(self) -> Draft:
        """Make the hidden folder in which the file is written."""
        return Draft(storage.parent(self.path), storage.basename(self.path))

    def publish(self, draft: Draft, source: str) -> None:
        """Make the draft's file `source` appear under the user's name."""
        self._check_free()
        draft.publish_file(source, self.path)
        draft.remove_abandoned()

    def _check_free(self) -> None:
        if storage.is_folder(self.path):
            raise OutputExistsError(f"{self.path} is a folder. Choose another name.")
        if storage.is_file(self.path) and not self._overwrite:
            raise _exists(self.path)


class OutputFolder:
    """A folder of part files. With `overwrite`, it replaces the files that an export recorded."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        self.path, self._overwrite = _follow_link(path), overwrite
        self._earlier_export()

    def new_draft(self) -> Draft:
        """Make the hidden folder in which the parts are written."""
        return Draft.for_folder(self.path)

    def publish(self, draft: Draft, parts: Mapping[str, str]) -> None:
        """Make the draft's files appear in the folder. `parts` has each path by its final name."""
        storage.write_bytes(success := draft.new_path(), b"")
        draft.publish_folder(
            {**parts, SUCCESS: success},
            self.path,
            marker=SUCCESS,
            record=_RECORD,
            replaces=self._earlier_export(),
        )
        draft.remove_abandoned()

    def _earlier_export(self) -> list[str]:
        """List the files to replace, and refuse a folder with other data, which would be mixed."""
        if storage.is_file(self.path):
            raise OutputExistsError(f"{self.path} is a file. Choose another name.")
        if has_manifest(self.path):
            raise OutputExistsError(f"{self.path} holds a dataset. Choose another folder.")
        recorded = owned.read_record(self.path, _RECORD) or migrations.export_files(self.path)
        files = owned.check_only_ours(self.path, set(recorded).__contains__, "export")
        owned.check_free(self.path, {SUCCESS}.difference(files))
        if files and not self._overwrite:
            raise _exists(self.path)
        return files


def _exists(path: str) -> OutputExistsError:
    return OutputExistsError(f"{path} exists. Choose another name, or pass --overwrite.")


def _follow_link(path: str | os.PathLike[str]) -> str:
    """Resolve a link that the user named, so that its target is replaced and the link stays."""
    normal = storage.normalize(path)
    return os.path.realpath(normal) if os.path.islink(normal) else normal
