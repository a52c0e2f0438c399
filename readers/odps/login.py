"""Reads endpoints and credentials from the environment, and carries them to other processes."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from odps import accounts

from readers.errors import DataprepError
from readers.odps.private import spark_is_running
from readers.options import parse_flag

_SEND = "DATAPREP_SEND_CREDENTIALS"
_STS_FILE = "ODPS_STS_ACCOUNT_FILE"


@contextlib.contextmanager
def hiding_secrets() -> Iterator[None]:
    """Drop pyodps's log lines that hold STS tokens (INFO) and signed headers (DEBUG)."""

    def is_safe(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    logger = logging.getLogger("odps.accounts")
    logger.addFilter(is_safe)
    try:
        yield
    finally:
        logger.removeFilter(is_safe)


@dataclass(frozen=True)
class _Credentials:
    access_id: str = field(repr=False)
    secret: str = field(repr=False)
    token: str | None = field(repr=False)


class Login:
    """The service's endpoints and the user's credentials, from the environment.

    Local workers inherit the environment, so a pickle leaves the keys out. Spark's executors
    inherit nothing, and `spark.executorEnv` would show keys in the UI and in launch commands,
    so a pickle that is made while Spark is running takes them along.
    """

    def __init__(self) -> None:
        endpoint = _endpoint("ODPS_ENDPOINT", "MAXCOMPUTE_ENDPOINT")
        if endpoint is None:  # pyodps would send the keys to Alibaba's public one.
            raise DataprepError(
                "No ODPS endpoint is set. Set ODPS_ENDPOINT or MAXCOMPUTE_ENDPOINT "
                "to the API endpoint of your project's region."
            )
        self.endpoint = endpoint
        self.tunnel_endpoint = _endpoint("ODPS_TUNNEL_ENDPOINT", "MAXCOMPUTE_TUNNEL_ENDPOINT")
        self.project = _setting("ODPS_PROJECT_NAME", "MAXCOMPUTE_PROJECT")
        self._keys: _Credentials | None = _keys_in_environment()
        self._send = parse_flag(_SEND, os.environ.get(_SEND) or True)
        self._received = False

    def __getstate__(self) -> dict[str, Any]:
        send = self._send and (self._received or spark_is_running())
        return vars(self) | {"_keys": self._keys if send else None, "_received": send}

    def account(self) -> accounts.BaseAccount:
        """Build the pyodps account that signs requests."""
        if os.path.isfile(os.environ.get(_STS_FILE, "")):
            return _account_in_file()
        keys = self._keys = self._keys or _keys_in_environment()
        if keys.token:
            return accounts.StsAccount(keys.access_id, keys.secret, keys.token, expired_hours=None)
        return accounts.CloudAccount(keys.access_id, keys.secret)

    def redact(self, text: str) -> str:
        """Replace the credentials in a text with `***`. Some service errors quote the access ID."""
        for secret in filter(None, vars(self._keys).values() if self._keys else ()):
            text = text.replace(secret, "***")
        return text


def _setting(*names: str) -> str | None:
    """Return the value of environment variables that mean the same. Refuse two that differ."""
    values = {value for name in names if (value := os.environ.get(name, "").strip())}
    if len(values) > 1:
        raise DataprepError(f"{' and '.join(names)} are both set, and differ. Unset one.")
    return values.pop() if values else None


def _endpoint(*names: str) -> str | None:
    value = _setting(*names)
    if value is not None:
        parts = urlsplit(value)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise DataprepError(
                f"{' or '.join(names)} must be an http:// or https:// URL, with no credentials."
            )
    return value


def _account_in_file() -> accounts.StsAccount:
    """Build an account from the STS file, which it reads again when the token expires."""
    try:
        with hiding_secrets():
            account = accounts.StsAccount.from_environments()
    except (OSError, ValueError, KeyError, TypeError):
        account = None
    if account is None or not account.sts_token:
        raise DataprepError(
            f"{_STS_FILE} must name a JSON file with accessKeyId, accessKeySecret and "
            "securityToken. Correct it, or unset it."
        )
    return account


def _keys_in_environment() -> _Credentials:
    if _setting(_STS_FILE):
        account = _account_in_file()
        return _Credentials(account.access_id, account.secret_access_key, account.sts_token)
    token = _setting("ODPS_STS_TOKEN")
    if token and _setting("ODPS_STS_ACCESS_KEY_ID"):
        names = [("ODPS_STS_ACCESS_KEY_ID",), ("ODPS_STS_ACCESS_KEY_SECRET",)]
        access_id, secret = (_setting(*one) for one in names)
    else:
        access_id = _setting("ODPS_ACCESS_ID", "MAXCOMPUTE_AK")
        secret = _setting("ODPS_ACCESS_KEY", "MAXCOMPUTE_SK")
    if not access_id or not secret:
        raise DataprepError(
            "This process has no ODPS credentials. Set ODPS_ACCESS_ID and ODPS_ACCESS_KEY, or "
            "MAXCOMPUTE_AK and MAXCOMPUTE_SK, or ODPS_STS_ACCESS_KEY_ID, "
            "ODPS_STS_ACCESS_KEY_SECRET and ODPS_STS_TOKEN."
        )
    return _Credentials(access_id, secret, token)
