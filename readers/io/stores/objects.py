"""S3, Google Cloud Storage and Azure Blob Storage, where a folder is only a prefix of names."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from readers.errors import DataprepError
from readers.io.ahead import STREAM_REQUESTS_AT_ONCE
from readers.io.stores.base import Store

_SECONDS_TO_COPY = 600


class ObjectStore(Store):
    def make_folder(self, path: str) -> None:
        # All that the client does is make a missing bucket, which rights on a prefix don't allow.
        with contextlib.suppress(PermissionError):
            super().make_folder(path)

    def remove_tree(self, folder: str) -> None:
        try:
            super().remove_tree(folder)
        except PermissionError:  # Some stores take deleting many at once for a right on the bucket.
            for file in self.walk(folder):
                self.remove(file.path)


class S3Store(ObjectStore):
    client = ("s3fs", "s3")

    def default_options(self) -> dict[str, Any]:
        """Enough connections for a stream: the client's own limit is 10."""
        import fsspec

        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        return {"config_kwargs": {"max_pool_connections": STREAM_REQUESTS_AT_ONCE, **configured}}


class GcsStore(ObjectStore):
    client = ("gcsfs", "gcs")


class AzureStore(ObjectStore):
    client = ("adlfs", "azure")

    def duplicate(self, source: str, target: str) -> None:
        """Azure may answer before it has copied. Until then the target is empty."""
        super().duplicate(source, target)
        size, deadline = self.info(source).size, time.monotonic() + _SECONDS_TO_COPY
        while self.info(target).size != size:
            if time.monotonic() > deadline:
                raise DataprepError(f"Azure didn't finish copying to {target}. Run this again.")
            time.sleep(0.5)
