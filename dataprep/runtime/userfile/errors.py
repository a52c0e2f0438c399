"""Tells the user's code from ours and from libraries, and shows its failures."""

import os
import re
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path

from dataprep.runtime.userfile.elasticdl import keras_3_edit
from readers.errors import DataprepError
from readers.redaction import without_logins, without_source_text

OUR_PACKAGES = ("readers", "dataprep", "trainer", "jobs")
_NOT_THE_USERS = (
    "<frozen",
    *(f"{Path(__file__).resolve().parents[3] / package}{os.sep}" for package in OUR_PACKAGES),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
_INSTALLED = re.compile("/(site|dist)-packages/")
# Shorter texts, and those of a long list such as a vocabulary, are ordinary words of a message.
_SHORTEST_SECRET, _MOST_SECRETS_IN_ONE_VALUE = 6, 16

# For each text that this process gave to the user's code, the name that errors show in its place.
_given: dict[str, str] = {}


class UserCodeError(DataprepError):
    """The user's own code raised. The message holds their frames and none of ours."""

    kind = "user_code"


def is_users_code(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS) and not _INSTALLED.search(filename)


def hide_in_errors(values: Mapping[str, object]) -> None:
    """Make `user_error` show `<name>` wherever a message repeats text from one of `values`."""
    for name, value in values.items():
        if isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            _given[value] = f"<{name}>"
        elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_SECRETS_IN_ONE_VALUE:
            for item in value.values() if isinstance(value, dict) else value:
                hide_in_errors({name: item})


def user_error(what: str, error: BaseException) -> UserCodeError:
    """Build the error for a failure of user code. `what` reads like "prepare_data failed on x".

    It ends up in logs and datasets, so it has no source text, which may spell out a password.
    """
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if is_users_code(frame.filename)]
    message = "".join(traceback.format_exception_only(error))
    if edit := keras_3_edit(error):
        message = f"{type(error).__name__}: {_gist(error)}\n{edit}"
    for text in sorted(_given, key=len, reverse=True):
        message = message.replace(text, _given[text])
    shown = without_source_text("".join([*traceback.format_list(theirs), message]))
    return UserCodeError(without_logins(f"{what}:\n{shown.rstrip()}"))


def _gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0]
