"""Wraps the pyodps client for one table, with bounded retries and errors that users can read."""

from __future__ import annotations

import dataclasses
import functools
import logging
import random
import threading
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa
import urllib3
from odps import ODPS, errors
from odps.models import Table
from odps.tunnel import (
    InstanceTunnel,
    TableTunnel,
)

from readers.errors import ChangedError, DataprepError, SourceMissingError
from readers.odps.address import Address
from readers.odps.login import Login, hiding_secrets
from readers.odps.private import DecodeError, NotRetried, own_options, without_retries
from readers.wording import counted

T = TypeVar("T")

# The waits add up to more than the five minutes over which the service counts its quotas.
DEFAULT_RETRIES = 12
FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 60
_RETRIES_AT_FIRST_CONTACT = 3
# Other workers and jobs compete for a table's new sessions, so one may wait through several
# periods of the quota: by default, for half an hour.
_QUOTA_WAITS_PER_RETRY = 10
_LONGEST_QUOTA_WAIT_SECONDS = 15
_QUOTA_WAITS_BEFORE_NOTICE = 5
_TRANSIENT_STATUSES = (308, 408, 429)
_TRANSIENT_CODES = ("FlowExceeded", "CorruptedDataStream", "DataUnderReplication")
MISSING_CODES = ("NoSuchObject", "NoSuchTable", "NoSuchPartition")
_CHANGED_CODES = ("TableModified", "SchemaModified", "DataVersionConflict")
_REMEDIES = {
    401: "Check the credentials in the environment.",
    403: "Check the credentials, and that they are granted access to the table.",
    404: "Check the names and the endpoint.",
}


class BadStream(Exception):
    """A transfer ended early or held too many rows, and pyodps didn't report it."""


class ServiceError(DataprepError):
    """The service refused a request, or kept failing. `code` is its name for the cause."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        if code in MISSING_CODES:
            self.kind = SourceMissingError.kind


_FAILURES = (
    errors.BaseODPSError,
    OSError,
    urllib3.exceptions.HTTPError,
    pa.ArrowInvalid,
    zlib.error,
    DecodeError,
    BadStream,
)


def changed_error(place: str) -> DataprepError:
    """Build the error for a table or partition that was written to during the job."""
    return ChangedError(
        f"{place} changed during the job, so its rows no longer have the same numbers. "
        "Run again when nothing writes to it, or read a partition that is finished."
    )


class Service:
    """Makes the requests about one table. It can be pickled, and connects on first use."""

    def __init__(self, address: Address, login: Login, retries: int = DEFAULT_RETRIES) -> None:
        project = address.project or login.project
        if not project:
            raise DataprepError(
                f"odps:///{address.table} names no project. "
                "Write odps://project/table, or set ODPS_PROJECT_NAME."
            )
        self.address = dataclasses.replace(address, project=project)
        self._login, self._retries = login, retries

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("address", "_login", "_retries")}

    @functools.cached_property
    def client(self) -> ODPS:
        login = self._login
        return ODPS(
            account=login.account(),
            project=login.project or self.address.project,
            endpoint=login.endpoint,
            tunnel_endpoint=login.tunnel_endpoint,
            logview_host=login.endpoint,  # Never used; without one, pyodps asks the service.
            overwrite_global=False,
        )

    @functools.cached_property
    def tunnel(self) -> TableTunnel:
        return without_retries(TableTunnel)(self.client, endpoint=self._login.tunnel_endpoint)

    def instance_tunnel(self, project: str) -> InstanceTunnel:
        endpoint = self._login.tunnel_endpoint
        return without_retries(InstanceTunnel)(self.client, project=project, endpoint=endpoint)

    def beside(self, table: str) -> Service:
        """Return the service for another table in the same project and schema."""
        return Service(dataclasses.replace(self.address, table=table), self._login, self._retries)

    def table(self) -> Table:
        """Return pyodps's handle on the table, whose metadata may be out of date."""
        address = self.address
        return self.client.get_table(address.table, address.project, address.schema)

    def describe(self) -> Table:
        """Return pyodps's handle on the table, with its metadata freshly loaded."""

        def load() -> Table:
            table = self.table()
            table.reload()
            return table

        # A mistyped endpoint shouldn't take five minutes to report.
        first = "client" not in vars(self)
        retries = min(self._retries, _RETRIES_AT_FIRST_CONTACT) if first else self._retries
        return self.call(load, str(self.address), retries)

    def call(
        self,
        request: Callable[[], T],
        place: str,
        retries: int | None = None,
        stop: threading.Event | None = None,
        waits_for_quota: bool = False,
    ) -> T:
        """Run `request` under our pyodps options, and retry it after each transient failure.

        Args:
            place: The URL of the table or partition, for messages.
            retries: The most retries, in place of the service's own number.
            stop: An event that ends the waiting, and makes the call fail.
            waits_for_quota: Whether to wait far longer when the quota of new sessions is used up.

        Raises:
            ChangedError: If the service says that the table has changed.
            ServiceError: If the service refuses the request, or the retries run out.
        """
        retries = self._retries if retries is None else retries
        stop = stop or threading.Event()
        failures = refusals = 0
        while True:
            try:
                with own_options(), hiding_secrets():
                    return request()
            except _FAILURES as raised:
                error = raised.original if isinstance(raised, NotRetried) else raised
            code, status = getattr(error, "code", None), getattr(error, "status_code", None)
            if code in _CHANGED_CODES:
                raise changed_error(place)
            cause = self._login.redact(" ".join(str(error).split()) or type(error).__name__)
            transient = not status or status >= 500 or status in _TRANSIENT_STATUSES
            if not transient and code not in _TRANSIENT_CODES:
                remedy = _REMEDIES.get(status or 0, "")
                raise ServiceError(f"{place}: ODPS refused: {cause} {remedy}".strip(), code)
            over_quota = waits_for_quota and (status == 429 or code == "FlowExceeded")
            if refusals >= retries * _QUOTA_WAITS_PER_RETRY if over_quota else failures >= retries:
                tries = counted(failures + refusals + 1, "try", "tries")
                raise ServiceError(
                    f"{place}: gave up after {tries}: {cause} Check the endpoint "
                    f"({self._login.endpoint}), the network and the project's tunnel quota.",
                    code,
                )
            logger = logging.getLogger("dataprep")
            if over_quota:
                wait = min(FIRST_WAIT_SECONDS * 2 ** min(refusals, 30), _LONGEST_QUOTA_WAIT_SECONDS)
                if (refusals := refusals + 1) == _QUOTA_WAITS_BEFORE_NOTICE:
                    logger.info("%s: waiting for the service's quota of new sessions.", place)
            else:
                wait = min(FIRST_WAIT_SECONDS * 2**failures, _LONGEST_WAIT_SECONDS)
                level = logging.WARNING if failures else logging.INFO
                logger.log(level, "%s: %s Trying again.", place, cause)
                failures += 1
            if stop.wait(wait * random.uniform(1, 1.25)):
                raise ServiceError(f"{place}: {cause}", code)
