"""The terms on which the processes of one job deal with each other."""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass, field

from readers.errors import UsageError
from trainer.options import WorkerOptions

KEY_VARIABLE = "DATAPREP_JOB_KEY"


@dataclass(frozen=True)
class Peering:
    """Whom a process admits, and how long it waits for them. Each new one has a random key.

    Attributes:
        timeout: The seconds after which a silent peer is lost.
        open_ports: Whether TensorFlow listens to the network itself, and admits anyone.
        key: The secret that a peer must prove to know.
        from_tf_config: Whether the user listed the addresses. A peer must then come from its own.
    """

    timeout: float = WorkerOptions.worker_timeout
    open_ports: bool = False
    key: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    from_tf_config: bool = False

    @classmethod
    def of(cls, options: WorkerOptions) -> Peering:
        return cls(options.worker_timeout, options.open_ports)

    def under_tf_config(self) -> Peering:
        """Return these terms for a process that a cluster manager started, with the user's key."""
        key = os.environ.get(KEY_VARIABLE)
        if key is not None and not key.strip():
            raise UsageError(
                f"{KEY_VARIABLE} is set, but empty. Give every process of the job the same secret "
                "in it, or unset it to admit whatever comes from the hosts in TF_CONFIG."
            )
        # A Secret that was made from a file often ends with a line break.
        return Peering(self.timeout, self.open_ports, (key or "").strip(), from_tf_config=True)
