"""Reads `TF_CONFIG`, without importing TensorFlow."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from readers.errors import DataprepError


class Cluster(NamedTuple):
    """Each role's addresses, and this process's place among them."""

    addresses: dict[str, list[str]]
    role: str
    number: int

    @classmethod
    def from_environment(cls) -> Cluster | None:
        text = os.environ.get("TF_CONFIG", "").strip()
        try:
            config = json.loads(text or "{}")
            if not config:
                return None
            task = config["task"]
            cluster = cls(config["cluster"], task["type"], int(task["index"]))
            cluster.port  # noqa: B018
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataprepError(
                f"TF_CONFIG can't be used ({type(error).__name__}: {error}). It should be like "
                '{"cluster": {"worker": ["a:2222", "b:2222"]}, '
                '"task": {"type": "worker", "index": 0}}, or unset.'
            ) from None
        return cluster

    def to_json(self) -> str:
        task = {"type": self.role, "index": self.number}
        return json.dumps({"cluster": self.addresses, "task": task})

    @property
    def name(self) -> str:
        """This process, as messages call it."""
        names = {"chief": "chief", "ps": f"server {self.number}"}
        return names.get(self.role, f"worker {self.number}")

    @property
    def port(self) -> int:
        return int(self.addresses[self.role][self.number].rpartition(":")[2])

    @property
    def members(self) -> list[str]:
        """The addresses of the processes that compute gradients in all-reduce, by rank."""
        return [*self.addresses.get("chief", ()), *self.addresses.get("worker", ())]

    @property
    def rank(self) -> int:
        return self.members.index(self.addresses[self.role][self.number])

    @property
    def on_loopback(self) -> bool:
        hosts = {one.rpartition(":")[0] for role in self.addresses.values() for one in role}
        return hosts <= {"127.0.0.1", "localhost", "[::1]"}
