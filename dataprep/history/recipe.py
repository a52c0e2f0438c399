"""The recipe of a conversion: all that decides its records, but for the inputs themselves."""

from __future__ import annotations

import datetime
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from dataprep.history.units import public_name
from dataprep.hooks import usage
from dataprep.hooks.loading import HookFile, HookFunction, HookSource
from dataprep.options import ConvertOptions
from dataprep.runtime.engines import Engine
from readers.base import digest
from readers.errors import DataprepError
from readers.io import storage

_MOST_LISTED = 100
_NAMED = "named:"
_SECRET = re.compile(r"(?i)(^|[_.-])(pass(word|wd)?|pwd|secret|token|credentials?|auth)($|[_.-])")
_SECRET_KEY = re.compile(r"(?i)(api|access|private|account|secret)[_-]?key|storage_options")
# These say how to reach the source, or which of its units to read, but not how to read them.
_FREE_READER_OPTIONS = (
    *("storage_options", "cache_dir", "cache_size", "retries", "compress"),
    *("partition", "instance", "listed_counts", "annotations"),
)
# The options that change a record. The others only choose and arrange records.
_RECORD_OPTIONS = ("exact", "raw_arrays")


class Recipe:
    """A job's own recipe, which compares itself with those that earlier jobs stored.

    stored: its JSON form. What the hook used is known only afterwards, and kept beside it.
    named: as in a record of usage, the files that the hook names, which C code may open unseen.
    """

    def __init__(
        self, options: ConvertOptions, hook: HookSource | None, opening: Mapping[str, Any]
    ) -> None:
        self._options, self._hook, self._opening = options, hook, opening
        reading = [
            (name, value)
            for name, value in sorted(opening.items())
            if name not in _FREE_READER_OPTIONS and not _is_secret(name)
        ]
        stored = {
            "hook": hook and _hook_digest(hook),
            "parameters": _value_digest(sorted(options.hook_params.items())),
            "reader": digest(reading),
            "options": options.identity(),
        }
        self.stored: dict[str, Any] = json.loads(json.dumps(stored))
        self.named = _named_files(hook, options.hook_params)

    def usage_differences(self, used: Mapping[str, str], engine: Engine) -> list[str]:
        """Which of the things that the hook used or named are different now, in words."""
        seen = {key: value for key, value in used.items() if not key.startswith(_NAMED)}
        changed: list[str] = []
        if any(value not in (usage.WRITTEN, usage.UNSEEN) for value in seen.values()):
            # A worker is asked, since it may have other files and variables than the driver.
            bundle = self._hook.bundle if isinstance(self._hook, HookFile) else None
            ((_, changed),) = engine.run(_changed_keys, bundle, [seen])
        names = {storage.basename(key.partition(":")[2]) for key in seen}
        changed += [
            key.replace(_NAMED, "file:", 1)
            for key, value in self.named.items()
            if used.get(key, value) != value
            and storage.basename(key.partition(":")[2]) not in names
        ]
        words = [f"the {usage.describe(key)}, which the hook uses, changed" for key in changed]
        return words if len(words) < 5 else [*words[:3], f"so did {len(words) - 3:,} more"]

    def origin(
        self, sources: list[str], units: Iterable[str], used: Mapping[str, str]
    ) -> dict[str, Any]:
        """The record that the manifest keeps for people."""
        hook = None
        if self._hook is not None:
            read = sorted(
                usage.describe(key)
                for key, value in used.items()
                if value not in (usage.WRITTEN, usage.UNSEEN) and not key.startswith(_NAMED)
            )
            hook = {
                "name": _hook_name(self._hook),
                "digest": self.stored["hook"],
                "parameters": _shown(self._options.hook_params),
                "used": read[:_MOST_LISTED],
                "used_count": len(read),
                "unseen": sorted(k.partition(":")[2] for k in used if used[k] == usage.UNSEEN),
            }
        return {
            "sources": [public_name(source) for source in sources[:_MOST_LISTED]],
            "source_count": len(sources),
            "partitions": [p for unit in units if (p := unit.partition("?partition=")[2])],
            "hook": hook,
            "options": _shown(self._options.as_typed() | dict(self._opening)),
            "version": _version(),
            "time": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }


def differences(
    earlier: Mapping[str, Any], now: Mapping[str, Any], *, records_only: bool = False
) -> list[str]:
    """How two stored recipes differ, in words."""
    words = {
        "hook": "the hook changed",
        "parameters": "the hook's parameters changed",
        "reader": "the reader or its options changed",
    }
    found = [text for key, text in words.items() if earlier.get(key) != now.get(key)]
    return found + [
        f"the option {name} changed from {earlier['options'].get(name)!r:.80} to {value!r:.80}"
        for name, value in now["options"].items()
        if earlier["options"].get(name) != value and (name in _RECORD_OPTIONS or not records_only)
    ]


def warn_of_varied(used: Mapping[str, str]) -> None:
    """It may be only a scratch file that another program writes, so the job goes on."""
    for key, value in used.items():
        if value == usage.VARIED and key.startswith(("file:", "module:", "variable:")):
            logging.getLogger("dataprep").warning(
                "The %s, which the hook uses, was not the same for all inputs. If the records "
                "depend on it, convert again with --update.",
                usage.describe(key),
            )
            return


def _changed_keys(bundle: Any, used: Mapping[str, str]) -> list[str]:
    return usage.changed_keys(used, bundle and bundle.locate().parent)


def _hook_digest(hook: HookSource) -> str | None:
    if isinstance(hook, HookFile):
        return hook.bundle.code_digest()
    assert isinstance(hook, HookFunction)
    return _value_digest(hook.function)


def _value_digest(value: Any) -> str | None:
    if value == []:
        return None
    from dataprep.hooks.digests import value_digest

    try:
        return value_digest(value)
    except Exception as error:
        raise DataprepError(
            f"The hook can't be sent to workers ({error}). Have it open files and "
            "connections on first use, or put it in a file and give the path."
        ) from error


def _hook_name(hook: HookSource) -> str:
    if isinstance(hook, HookFile):
        return storage.basename(hook.bundle.main)
    assert isinstance(hook, HookFunction)
    function = getattr(hook.function, "func", hook.function)
    return str(getattr(function, "__qualname__", type(function).__name__))


def _named_files(hook: HookSource | None, parameters: Mapping[str, Any]) -> dict[str, str]:
    texts = [os.fspath(v) for v in parameters.values() if isinstance(v, str | os.PathLike)]
    paths = {text: text for text in texts if os.path.isfile(text)}
    if isinstance(hook, HookFile):
        bundle = hook.bundle
        home = bundle.path.removesuffix(bundle.main)
        paths |= {name: home + name for name in bundle.files.keys() - bundle.code.keys()}
    return {_NAMED + name: usage.path_digest("file", paths[name]) for name in sorted(paths)}


def _is_secret(name: str) -> bool:
    return bool(_SECRET.search(name) or _SECRET_KEY.search(name))


def _shown(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): "(hidden)" if _is_secret(str(name)) else _shown_value(value)
        for name, value in values.items()
    }


def _shown_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _shown(value) if len(value) <= _MOST_LISTED else "(a large dict)"
    if isinstance(value, list | tuple):
        return [_shown_value(item) for item in value[:_MOST_LISTED]]
    if isinstance(value, str | os.PathLike):
        return public_name(os.fspath(value))[:1000]
    is_plain = value is None or type(value) in (bool, int, float)
    return value if is_plain else f"(a {type(value).__name__})"


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("dataprep-recordio")
    except metadata.PackageNotFoundError:  # A checkout that was never installed.
        return "unknown"
