"""Holds every use of pyodps's undocumented API, and the one use of pyspark's.

A missing name is an error on import, because an override that pyodps no longer calls would
otherwise do nothing, unnoticed. `tests/readers/odps/test_private.py` tests what each must do.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import odps
import pyarrow as pa
import pyarrow.compute as pc
from odps.tunnel import InstanceDownloadSession, InstanceTunnel, TableDownloadSession, TableTunnel

from readers.errors import DataprepError


def internal(name: str) -> Any:
    """Return the pyodps object at `module:attribute`, or say that this version lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise DataprepError(
            f"pyodps {odps.__version__} has no {name.replace(':', '.')}, which dataprep needs. "
            "Install the version of pyodps in dataprep's constraints.txt, or upgrade dataprep."
        ) from None


DecodeError = internal("odps.tunnel.pb.errors:DecodeError")
arrow_type_of = internal("odps.tunnel.io.types:odps_type_to_arrow_type")
_get_options = internal("odps.config:get_global_options")
_set_options = internal("odps.config:set_global_options")
_RestClient = internal("odps.rest:RestClient")
internal("odps.rest:RestClient.is_ok")
internal("odps.rest:RestClient.request")
internal("odps.tunnel.io.reader:TunnelArrowReader._convert_struct_timestamps")
_tunnel_rest = internal("odps.tunnel.base:BaseTunnel.tunnel_rest")


@functools.cache
def _our_options() -> Any:
    ours = {
        "local_timezone": False,  # Otherwise a DATETIME shifts with the machine's zone.
        "table_read_limit": None,
        "retry_times": 0,
        "retry_delay": 0,
        "use_legacy_logview": True,  # Saves a request.
    }
    with odps.config.option_context(ours) as options:
        return options


@contextlib.contextmanager
def own_options() -> Iterator[None]:
    """Apply our pyodps settings to this thread for one block, since user code may use pyodps too.

    `option_context` does the same, but copies every option each time, and this runs for each batch.
    """
    theirs = _get_options()
    _set_options(_our_options())
    try:
        yield
    finally:
        _set_options(theirs)


class NotRetried(odps.errors.ODPSError):
    """Wraps an error to carry it past pyodps's own retries, which on a 429 never end."""

    def __init__(self, original: Exception) -> None:
        super().__init__("", status_code=400)
        self.original = original


class _TunnelClient(_RestClient):  # type: ignore[misc, valid-type]
    def is_ok(self, resp: Any) -> bool:
        return resp.status_code < 300  # A 308 means "ask again", and has no data.

    def request(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().request(*arguments, **options)
        except odps.errors.BaseODPSError as error:
            raise NotRetried(error) from None


@functools.cache
def without_retries(tunnel_class: type) -> type:
    """Return a subclass of a tunnel that makes each request once, and fails with `NotRetried`."""

    def client(tunnel: TableTunnel | InstanceTunnel) -> _TunnelClient:
        theirs = _tunnel_rest.fget(tunnel)
        ours = _TunnelClient(theirs.account, theirs.endpoint)
        ours.__dict__.update(vars(theirs))
        return ours

    members = {"tunnel_rest": functools.cached_property(client)}
    return type(tunnel_class.__name__, (tunnel_class,), members)


def keep_columns(
    session: TableDownloadSession | InstanceDownloadSession, names: Sequence[str]
) -> None:
    """Narrow a session's schema to `names`, since pyodps fails on unread columns of other types."""
    session.schema = odps.types.OdpsSchema([session.schema[name] for name in names])


def keep_null_timestamps(stream: Any) -> None:
    """Replace pyodps's faulty conversion of a query's TIMESTAMP columns in this stream.

    They arrive as seconds and nanoseconds. pyodps turns a null into 1970, and lets a time outside
    the years 1678 to 2261 wrap around.
    """
    stream._convert_struct_timestamps = _join_timestamps


def _join_timestamps(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = batch.columns
    for index, (column, field) in enumerate(zip(batch.columns, schema, strict=True)):
        if pa.types.is_struct(column.type) and pa.types.is_timestamp(field.type):
            seconds, nanoseconds = column.flatten()
            try:
                ticks = pc.add_checked(pc.multiply_checked(seconds, 10**9), nanoseconds)
            except pa.ArrowInvalid:
                raise DataprepError(
                    f"Column {field.name!r} has a TIMESTAMP outside the years 1678 to 2261, which "
                    "Arrow's nanoseconds can't hold. Cast it to DATETIME in a query."
                ) from None
            columns[index] = ticks.cast(pa.timestamp("ns"))
    return pa.RecordBatch.from_arrays(columns, names=schema.names)


def spark_is_running() -> bool:
    """Return True if this process has an active Spark context, or a session of Spark Connect.

    pyspark has no public way to ask, and `dataprep.spark` lies above this package.
    """
    connect = sys.modules.get("pyspark.sql.connect.session")
    if connect is not None and connect.SparkSession._default_session is not None:
        return True
    context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return context is not None and context._active_spark_context is not None
