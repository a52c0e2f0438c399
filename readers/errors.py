"""The errors that users see. Each message gives the cause, the place and the remedy."""

from __future__ import annotations

import importlib
from types import ModuleType


class DataprepError(Exception):
    """A failure that the user can act on. The CLI prints its message without a traceback.

    Attributes:
        kind: A short name of the cause, for programs. It stays the same in later releases.

    Example:
        >>> import readers
        >>> try:
        ...     readers.open_reader("data", reader="no-such-reader")
        ... except readers.DataprepError as error:
        ...     print(error.kind, error)
        refused There is no reader named 'no-such-reader'. The readers are: ...
    """

    kind = "refused"


class UsageError(DataprepError):
    """An option or an argument is wrong, whatever the data."""

    kind = "usage"


class OutputExistsError(DataprepError):
    """The output already holds data that this command may not replace."""

    kind = "exists"


class ChangedError(DataprepError):
    """A source, hook or dataset has changed since earlier work was done on it."""

    kind = "changed"


class CorruptDataError(DataprepError):
    """Stored bytes break their format, or differ from what the manifest recorded.

    Example:
        >>> import pathlib, readers
        >>> _ = pathlib.Path("cut.tfrecord").write_bytes(b"too short")
        >>> try:
        ...     readers.open_reader("cut.tfrecord").tasks()
        ... except readers.CorruptDataError as error:
        ...     print(error)
        /.../cut.tfrecord: at offset 0: the file is cut inside a record's header. ...
    """

    kind = "corrupt"


class CutFileError(CorruptDataError):
    """A file ends too soon."""


class DatasetChangedError(ChangedError, CorruptDataError):
    """The version of a dataset that a reader opened is no longer there."""


class PrunedError(DatasetChangedError):
    """A dataset's version was replaced, and then deleted when its time had passed."""

    kind = "pruned"


class UnreadableFileError(DataprepError):
    """One file of a source can't be read, though the others can."""

    kind = "input"


class SourceMissingError(DataprepError):
    """A source doesn't exist, or holds no data, as when its disk is not mounted."""

    kind = "source_missing"


class SourceUnfinishedError(DataprepError):
    """A part of a source is still being written."""

    kind = "source_unfinished"


class UnexpectedError(DataprepError):
    """A worker failed for an unknown reason, so another try may succeed."""

    kind = "unexpected"


def corrupt(path: str, offset: int, problem: str, *, is_cut: bool = False) -> CorruptDataError:
    """Build the error for damage at a known offset of a file."""
    return (CutFileError if is_cut else CorruptDataError)(
        f"{path}: at offset {offset}: {problem}. Restore the file from a copy, or make it again."
    )


def check_version(what: object, version: int, newest: int) -> None:
    """Raise `DataprepError` if `version` is past `newest`. `what` names the stored thing."""
    if version > newest:
        raise DataprepError(
            f"{what} has format version {version}, from a newer dataprep; this one reads up to "
            f"{newest}. Upgrade dataprep."
        )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise DataprepError(
            f"This needs {error.name}, which is not installed. "
            f'In the dataprep checkout, run: pip install ".[{extra}]"'
        ) from None
