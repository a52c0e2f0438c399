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
            for place in (cluster, *cluster.places(*cluster.addresses)):
                place.port  # noqa: B018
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
    def address(self) -> str:
        return self.addresses[self.role][self.number]

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    def places(self, *roles: str) -> list[Cluster]:
        """List the processes that have these roles, each as it sees the cluster."""
        return [
            Cluster(self.addresses, role, number)
            for role in roles
            for number in range(len(self.addresses.get(role, ())))
        ]

    def turn_on_host(self, *roles: str) -> int:
        """Return this process's number among its host's with these roles."""
        here = [place for place in self.places(*roles) if place.host == self.host]
        return here.index(self)

    @property
    def members(self) -> list[str]:
        """The addresses of the processes that compute gradients in all-reduce, by rank."""
        return [*self.addresses.get("chief", ()), *self.addresses.get("worker", ())]

    @property
    def rank(self) -> int:
        return self.members.index(self.address)

    @property
    def on_loopback(self) -> bool:
        hosts = {place.host for place in self.places(*self.addresses)}
        return hosts <= {"127.0.0.1", "localhost", "::1"}
