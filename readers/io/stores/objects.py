"""Object stores such as Google's and Azure's, where a folder is only a prefix of names."""

from __future__ import annotations

import time

from readers.errors import DataprepError
from readers.io import urls
from readers.io.stores.base import Store

_SECONDS_TO_COPY = 600


def no_such_bucket(path: str) -> DataprepError:
    """Build the error for a write that a store answers with "not found"."""
    return DataprepError(
        f"The bucket {urls.root_of(path)} doesn't exist, so {path} can't be written. Check its "
        "name, or create it first."
    )


class ObjectStore(Store):
    def make_folder(self, path: str) -> None:
        """Do nothing: a folder exists once it has a file, and the client would make a bucket."""

    def remove_empty_folder(self, folder: str) -> None:
        """Delete the real folder that some servers keep. The client's rmdir is for buckets."""
        is_inside = folder != urls.root_of(folder)
        if is_inside and self.kind(folder) == "directory" and not self.names_in(folder):
            self.remove(folder)

    def write_bytes(self, path: str, data: bytes) -> None:
        try:
            super().write_bytes(path, data)
        except Exception as error:  # Azure's client raises an error of its own.
            if isinstance(error, FileNotFoundError) or getattr(error, "status_code", 0) == 404:
                raise no_such_bucket(path) from None
            raise


class GcsStore(ObjectStore):
    client = ("gcsfs", "gcs")


class AzureStore(ObjectStore):
    client = ("adlfs", "azure")

    def duplicate(self, source: str, target: str) -> None:
        """Copy a file and wait for it, since Azure may answer while the target is still empty."""
        super().duplicate(source, target)
        size, deadline = self.info(source).size, time.monotonic() + _SECONDS_TO_COPY
        while self.info(target).size != size:
            if time.monotonic() > deadline:
                raise DataprepError(f"Azure didn't finish copying to {target}. Run this again.")
            time.sleep(0.5)
