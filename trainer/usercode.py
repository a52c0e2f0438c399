"""Calls into the user's code: reading its signatures, and reporting its failures."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from dataprep.runtime.userfile import user_error
from readers.errors import DataprepError
from trainer.faults import is_lost_peer


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Report a failure in the block as the user's, with their frames and the message `what`."""
    try:
        yield
    except DataprepError:
        raise
    except Exception as error:
        if is_lost_peer(error):
            raise
        raise user_error(what, error) from error


def required_parameters(function: Callable[..., Any]) -> list[str]:
    """Return the names of the positional parameters of `function` that have no default."""
    return [
        name
        for name, one in inspect.signature(function).parameters.items()
        if one.default is one.empty and one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    ]
