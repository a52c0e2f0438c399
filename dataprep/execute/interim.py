"""Bridges to the worker's earlier interface, until it has moved to the new one."""

from __future__ import annotations

from typing import Any

from dataprep.execute import rejection
from dataprep.runtime import breadcrumb
from dataprep.runtime.userfile import UserCodeError

_new: Any = breadcrumb
limit_input_time = getattr(_new, "limit_input_time", lambda seconds: None)
leave_breadcrumb = (
    _new.leave_breadcrumb
    if hasattr(_new, "limit_input_time")
    else lambda place, name="": _new.leave_breadcrumb(place)
)
crash_error = getattr(
    rejection,
    "crash_error",
    lambda name, how: UserCodeError(f"The hook crashed its process on {name}, twice: it {how}."),
)
