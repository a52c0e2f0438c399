"""The errors that users see. Each message gives the cause, the place and the remedy."""

from __future__ import annotations

import importlib
from types import ModuleType


class DataprepError(Exception):
    """A failure that the user can act on. The CLI prints its message without a traceback.

    `kind` is a name for programs, which stays the same in later releases.
    """

    kind = "refused"


class UsageError(DataprepError):
    """An option or an argument is wrong, whatever the data."""

    kind = "usage"


class OutputExistsError(DataprepError):
    """The output holds something that this command may not replace."""

    kind = "exists"


class ChangedError(DataprepError):
    """Something that work so far depends on is no longer what it was."""

    kind = "changed"


class CorruptDataError(DataprepError):
    """Stored bytes break their format, or differ from what the manifest recorded."""

    kind = "corrupt"


class DatasetChangedError(ChangedError, CorruptDataError):
    """A dataset was updated or overwritten after it was opened."""


class UnreadableFileError(DataprepError):
    """One file of a source can't be read, though the others can."""

    kind = "input"


class UnexpectedError(DataprepError):
    """A worker failed in a way that we can't explain, so another try may succeed."""

    kind = "unexpected"


def corrupt(path: str, offset: int, problem: str) -> CorruptDataError:
    """The error for damage at a known place in a file."""
    return CorruptDataError(
        f"{path}: at offset {offset}: {problem}. Restore the file from a copy, or make it again."
    )


def check_version(what: object, version: int, newest: int) -> None:
    """Refuse something that a later release stored. `what` names it, usually by its path."""
    if version > newest:
        raise DataprepError(
            f"{what} has format version {version}, from a newer dataprep; this one reads up to "
            f"{newest}. Upgrade dataprep."
        )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise DataprepError(
            f"This needs {error.name}, which is not installed. "
            f'In the dataprep checkout, run: pip install ".[{extra}]"'
        ) from None
