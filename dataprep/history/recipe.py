"""The recipe of a conversion: all that decides its records, but for the inputs themselves."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from dataprep.hooks import usage
from dataprep.hooks.fingerprints import path_digest
from dataprep.hooks.loading import HookFile, HookSource
from dataprep.options import ConvertOptions
from dataprep.runtime.engines import ENGINES, Engine
from dataprep.runtime.userfile import Bundle
from readers.base import digest
from readers.datasets import manifest
from readers.errors import DataprepError
from readers.io import storage
from readers.redaction import conceal, find_salt, is_public, new_salt, salted_digest, shown_source

# Goes up with each release that makes other records of the same inputs and options.
_READING = 2
_MOST_LISTED = 100
_NAMED = "named:"
# These say how to reach the source, or which of its units to read, but not how to read them.
_FREE_READER_OPTIONS = (
    *("storage_options", "cache_dir", "cache_size", "retries", "compress"),
    *("partition", "snapshot", "instance", "listed_counts", "annotations"),
)
# These hold names that the dataset shows in any case. Other reader options may hold secrets.
_SHOWN_READER_OPTIONS = ("reader", "columns", "annotations", "partition", "snapshot")


class Recipe:
    """A job's own recipe, which compares itself with those that earlier jobs stored.

    Attributes:
        stored: The recipe as JSON. What the hook used is known only afterwards, and kept beside it.
        named: The digests of the files that the hook names, which C code may open unseen.
    """

    def __init__(
        self,
        options: ConvertOptions,
        hook: HookSource | None,
        opening: Mapping[str, Any],
        output: str,
    ) -> None:
        """Record the options, the hook and the reader's options `opening` of a job on `output`."""
        self._options, self._hook, self._opening, self._output = options, hook, opening, output
        reading = {k: v for k, v in sorted(opening.items()) if k not in _FREE_READER_OPTIONS}
        parameters = options.hook_params
        stored: dict[str, Any] = {
            "reading": _READING,
            "hook": hook and hook.digest(),
            "parameters": _parameters_digest(parameters) if parameters else None,
            "reader": digest(list(reading.items())),
            "options": options.identity(),
        }
        for key, values in (("parameters", parameters), ("reader", _private(reading))):
            if not all(map(is_public, values.values())):
                stored[key] = salted_digest(stored[key], self._salt)
        self.stored: dict[str, Any] = json.loads(json.dumps(stored))
        self.named = _named_files(hook, parameters)

    @functools.cached_property
    def _salt(self) -> str:
        return _salt_of(self._output)

    def _concealed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return conceal(values, "" if all(map(is_public, values.values())) else self._salt)

    def has_hook_of(self, earlier: Mapping[str, Any]) -> bool:
        """Return True if a stored recipe read its inputs alike, and gave them to the same hook."""
        return not differences({**earlier, "options": self.stored["options"]}, self.stored)

    def usage_differences(self, used: Mapping[str, str], engine: Engine) -> list[str]:
        """Describe each thing that the hook used or named and that changed."""
        seen = {key: value for key, value in used.items() if not key.startswith(_NAMED)}
        changed: list[str] = []
        if any(value not in (usage.WRITTEN, usage.UNSEEN) for value in seen.values()):
            # A worker is asked, since it may have other files and variables than the driver.
            bundle = self._hook.bundle if isinstance(self._hook, HookFile) else None
            ((_, changed),) = engine.run(_changed_keys, bundle, [seen])
            if ENGINES[self._options.engine].is_remote:
                usage.check_variables({key: seen[key] for key in seen.keys() - changed})
        opened = (key for key in seen if key.startswith(("file:", "database:")))
        names = {storage.basename(key.partition(":")[2]) for key in opened}
        changed += [
            key.replace(_NAMED, "file:", 1)
            for key, value in self.named.items()
            if used.get(key, value) != value
            and storage.basename(key.partition(":")[2]) not in names
        ]
        described = dict.fromkeys(usage.describe(key).replace(" ./", " ", 1) for key in changed)
        words = [f"the {thing}, which the hook uses, changed" for thing in described]
        return words if len(words) < 5 else [*words[:3], f"so did {len(words) - 3:,} more"]

    def origin(
        self, sources: list[str], units: Iterable[str], used: Mapping[str, str]
    ) -> dict[str, Any]:
        """Build the manifest's record of what a conversion was made from. It holds no secret."""
        hook = None
        if self._hook is not None:
            read = sorted(
                usage.describe(key)
                for key, value in used.items()
                if value not in (usage.WRITTEN, usage.UNSEEN) and not key.startswith(_NAMED)
            )
            hook = {
                "name": self._hook.name,
                "digest": self.stored["hook"],
                "parameters": self._concealed(self._options.hook_params),
                "used": read[:_MOST_LISTED],
                "used_count": len(read),
                "unseen": sorted(k.partition(":")[2] for k in used if used[k] == usage.UNSEEN),
            }
        options = self._options.as_typed() | dict(self._opening)
        options |= self._concealed(_private(self._opening))
        if "annotations" in options:
            options["annotations"] = shown_source(str(options["annotations"]))
        return {
            "sources": [shown_source(source) for source in sources[:_MOST_LISTED]],
            "source_count": len(sources),
            "partitions": [p for unit in units if (p := unit.partition("?partition=")[2])],
            "hook": hook,
            "options": json.loads(json.dumps(options, default=str)),
            "version": _version(),
            "time": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }


def differences(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describe how two stored recipes differ."""
    if earlier.get("reading") != now["reading"]:
        return ["it was converted by a release of dataprep that read some inputs differently"]
    words = {
        "hook": "the hook changed",
        "parameters": "the hook's parameters changed",
        "reader": "the reader or its options changed",
    }
    found = [text for key, text in words.items() if earlier[key] != now[key]]
    return found + [
        f"the option {name} changed from {earlier['options'].get(name)!r:.80} to {value!r:.80}"
        for name, value in now["options"].items()
        if earlier["options"].get(name) != value
    ]


def _changed_keys(bundle: Bundle | None, used: Mapping[str, str]) -> list[str]:
    return usage.changed_keys(used, bundle.locate().parent if bundle else None)


def _parameters_digest(parameters: Mapping[str, Any]) -> str:
    from dataprep.hooks.digests import value_digest  # It imports cloudpickle, which is slow.

    return value_digest(sorted(parameters.items()))


def _named_files(hook: HookSource | None, parameters: Mapping[str, Any]) -> dict[str, str]:
    texts = [os.fspath(v) for v in parameters.values() if isinstance(v, str | os.PathLike)]
    paths = {text: text for text in texts} | (hook.named_paths() if hook else {})
    return {
        _NAMED + name: path_digest("module", path)
        for name, path in sorted(paths.items())
        if os.path.isfile(path)
    }


def _private(opening: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in opening.items() if name not in _SHOWN_READER_OPTIONS}


def _salt_of(output: str) -> str:
    """Return the salt of the unfinished job or the dataset in `output`, or else a new one.

    All jobs on one output share a salt, so that equal values have equal digests there.
    """
    salt = None
    with contextlib.suppress(OSError, DataprepError):  # The job reports what is wrong there.
        if storage.is_file(job_file := storage.join(output, manifest.JOB_FILE)):
            salt = find_salt(storage.read_bytes(job_file).decode(errors="replace"))
        if salt is None and manifest.has_manifest(output):
            salt = find_salt(str(manifest.read_manifest(output).conversions))
    return salt or new_salt()


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("dataprep-recordio")
    except metadata.PackageNotFoundError:  # A checkout that was never installed.
        return "unknown"
