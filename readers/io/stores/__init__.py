"""All that differs between the places where files lie. `storage` is the way to them.

`base` states what every store promises, and keeps it for a store that fsspec serves as it should.
The other modules mend what their store or its client does otherwise. A new store that needs
mending is one module, one row below, and one entry in the tests' conformance suite.
"""

from __future__ import annotations

import functools
import pkgutil

from readers.io.stores.base import Store

_STORES = {
    "": "local:LocalStore",
    **dict.fromkeys(("s3", "s3a"), "s3:S3Store"),
    **dict.fromkeys(("gs", "gcs"), "objects:GcsStore"),
    **dict.fromkeys(("az", "abfs", "abfss"), "objects:AzureStore"),
    "oss": "oss:OssStore",
    **dict.fromkeys(("hdfs", "webhdfs"), "hdfs:HdfsStore"),
    **dict.fromkeys(("http", "https"), "http:HttpStore"),
}


@functools.cache
def store_for(scheme: str) -> Store:
    """Return the store of a URL scheme. The empty scheme is the local disk's."""
    home = _STORES.get(scheme.lower())
    return pkgutil.resolve_name(f"{__name__}.{home}")() if home else Store()
