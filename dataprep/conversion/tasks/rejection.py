"""What becomes of an input that can't be converted, or that kills the process converting it."""

from __future__ import annotations

import errno
import re

from dataprep.conversion.job import ConvertTask
from dataprep.encoding.features import SchemaConflictError
from dataprep.options import ConvertOptions
from dataprep.runtime.processes import Crash
from dataprep.runtime.userfile import UserCodeError
from readers.errors import DataprepError
from readers.redaction import stored_rejection, without_logins

# These say that the machine is in trouble, not the input.
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM)
# Where the hook lay differs between machines, and a dataset must not.
_FRAME_FOLDER = re.compile(r'(?<=^  File ").*/(?=[^/]*", line )', re.MULTILINE)


class ErrorPolicy:
    """Raises an input's error or, with `--on-error skip`, lists it in `rejected`."""

    def __init__(self, options: ConvertOptions) -> None:
        self.skips = options.on_error == "skip"
        self.rejected: list[dict[str, str]] = []
        self._options = options

    def reject(self, name: str, error: DataprepError) -> None:
        cause = error.__cause__
        exhausted = isinstance(cause, MemoryError) or getattr(cause, "errno", None) in _EXHAUSTED
        if not self.skips or exhausted or isinstance(error, SchemaConflictError):
            error.args = (without_logins(str(error)),)  # A plugin may name its shards by URLs.
            raise error
        self.rejected.append(stored_rejection(name, _FRAME_FOLDER.sub("", str(error))))
        check_rejected(self.rejected, self._options)


def check_rejected(rejected: list[dict[str, str]], options: ConvertOptions) -> None:
    most = options.max_errors if options.on_error == "skip" else 0
    if most is not None and len(rejected) > most:
        raise DataprepError(
            f"More than {most} inputs were rejected. Fix them, or allow more with --on-error skip "
            f"--max-errors. The last was {rejected[-1]['name']}: {rejected[-1]['error']}"
        )


def after_crash(task: ConvertTask, crashes: list[Crash]) -> ConvertTask | None:
    """Return the task to run after its worker has died, or None to give up.

    A first death may be the machine's fault, and a second that of a hook that leaks memory. With
    the `journal`, the third attempt calls the hook on the same input first, so a third death is
    blamed on that input. A timeout is blamed on its input at once.
    """
    *earlier, last = crashes
    blamed = dict(task.crashes)
    is_sure = last.timed_out or (len(earlier) > 1 and earlier[-1].place == last.place)
    if is_sure and last.place is not None and last.place not in blamed:
        return task._replace(crashes=(*task.crashes, (last.place, last.how)))
    furthest, in_vain = -1, 0
    for place in (crash.place for crash in crashes if crash.place not in blamed):
        in_vain += place is None or place <= furthest
        furthest = max(furthest, place or 0)
    return task if in_vain < 4 else None


def crash_error(name: str, how: str) -> UserCodeError:
    """Build the error for an input that `after_crash` has blamed."""
    if "--input-timeout" in how:
        return UserCodeError(f"The hook hung on {name}: it {how}.")
    return UserCodeError(f"The hook crashed its process on {name}, each time: it {how}.")
