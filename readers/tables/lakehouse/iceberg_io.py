"""Lets `pyiceberg` read a table's metadata through our stores, with the login that they use."""

from __future__ import annotations

from typing import Any, NoReturn

from pyiceberg.io import FileIO, InputFile

from readers.io import access, storage

# The property that names the user's source, whose storage options and cache apply to its files.
SOURCE = "dataprep.source"
_S3_OPTIONS = {
    "endpoint": "endpoint_url",
    "access-key-id": "key",
    "secret-access-key": "secret",
    "session-token": "token",
    "profile-name": "profile",
}


class StoreIO(FileIO):
    """Opens files for reading only.

    Attributes:
        settings: What applies to each bucket that was met. Whoever reads there later keeps these.
    """

    def __init__(self, properties: dict[str, Any]) -> None:
        super().__init__(properties)
        self.settings: dict[str, access.Access] = {}

    def locate(self, location: str) -> str:
        """Return a file's path as our stores spell it, and make its bucket reachable."""
        path, source = storage.normalize(location), self.properties[SOURCE]
        if storage.is_remote(path) and (root := storage.root_of(path)) not in self.settings:
            options = access.setting(source, "storage_options") or self._catalog_login(root)
            self.settings[root] = access.Access([path], options, access.setting(source, "cache"))
        return path

    def _catalog_login(self, root: str) -> dict[str, Any]:
        """Return the S3 settings that a catalog is configured with or hands out, for s3fs."""

        def setting(name: str) -> str | None:
            return self.properties.get(f"s3.{name}") or self.properties.get(f"client.{name}")

        options: dict[str, Any] = {v: setting(k) for k, v in _S3_OPTIONS.items() if setting(k)}
        if region := setting("region"):
            options["client_kwargs"] = {"region_name": region}
        return options if root.startswith("s3") else {}

    def new_input(self, location: str) -> InputFile:
        return _StoreFile(self.locate(location))

    def new_output(self, location: str) -> NoReturn:
        raise PermissionError(f"dataprep never writes to an Iceberg table: {location}")

    def delete(self, location: object) -> NoReturn:
        self.new_output(str(location))


class _StoreFile(InputFile):
    def __len__(self) -> int:
        return storage.info(self.location).size

    def exists(self) -> bool:
        return storage.is_file(self.location)

    def open(self, seekable: bool = True) -> Any:
        return storage.open_read(self.location)
