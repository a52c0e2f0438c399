"""Tells the user's code from ours and from libraries, and shows its failures."""

import os
import re
import sysconfig
import traceback
from pathlib import Path

from dataprep.runtime.userfile.elasticdl import keras_3_edit
from readers.errors import DataprepError

OUR_PACKAGES = ("readers", "dataprep", "trainer", "jobs")
_NOT_THE_USERS = (
    "<frozen",
    *(f"{Path(__file__).resolve().parents[3] / package}{os.sep}" for package in OUR_PACKAGES),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
_INSTALLED = re.compile("/(site|dist)-packages/")


class UserCodeError(DataprepError):
    """The user's own code raised. The message holds their frames and none of ours."""

    kind = "user_code"


def is_users_code(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS) and not _INSTALLED.search(filename)


def user_error(what: str, error: BaseException) -> UserCodeError:
    """The error to raise when user code failed. `what` reads like "prepare_data failed on x"."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if is_users_code(frame.filename)]
    lines = traceback.format_list(theirs) + traceback.format_exception_only(error)
    if edit := keras_3_edit(error):
        lines = [*traceback.format_list(theirs), f"{type(error).__name__}: {_gist(error)}\n{edit}"]
    return UserCodeError(f"{what}:\n{''.join(lines).rstrip()}")


def _gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0]
