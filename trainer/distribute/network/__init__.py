"""How a process reaches its peers, and who can reach it. Nothing here imports TensorFlow.

Whoever reaches TensorFlow's server can run code as the user. `confine` therefore keeps that server
on the loopback device, and `link` carries the job's own connections between machines.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable

from readers.errors import DataprepError
from trainer.distribute.cluster import Cluster
from trainer.distribute.network import link
from trainer.distribute.network.confine import PrivatePort, bind_everywhere
from trainer.distribute.peering import Peering

# TensorFlow knows each process by one of these addresses, which is the same on every machine, as
# the chief of parameter servers passes its list on. gRPC takes them, and no others, to the link.
_ALIASES = ipaddress.IPv4Network("127.77.0.0/16")
_POLL_SECONDS = 0.1
_PROBE_SECONDS = 25

# A link is needed until its process has ended, since TensorFlow takes its leave even at exit.
_links: list[subprocess.Popen[bytes]] = []


class Network:
    """One process's connection to its job. Make it before TensorFlow's server.

    Attributes:
        cluster: The job's addresses, as the user or the launcher gave them.
        addresses: The addresses that TensorFlow is to be given in their place.
        timeout: The seconds after which a silent peer is lost.
    """

    def __init__(self, cluster: Cluster, peering: Peering) -> None:
        self.cluster, self.timeout = cluster, peering.timeout
        self.addresses = {role: list(listed) for role, listed in cluster.addresses.items()}
        self._port: PrivatePort | None = None
        self._proxy: tuple[str, int] | None = None
        if peering.open_ports:
            return
        if cluster.on_loopback and not peering.from_tf_config:
            self._port = PrivatePort(cluster.port)  # A link would add nothing on one machine.
        else:
            with bind_everywhere(cluster.port) as public:
                self._port = PrivatePort()
                self._start_link(public, self._port.number, peering)

    def starting_server(self) -> contextlib.AbstractContextManager[None]:
        """Wrap the start of TensorFlow's server."""
        return self._port.opening() if self._port else contextlib.nullcontext()

    def target(self, place: Cluster) -> str:
        """Return the URL by which a session reaches the server of another process."""
        return f"grpc://{self.addresses[place.role][place.number]}"

    def answers(self, place: Cluster, *, serving: bool = True) -> bool:
        """Return whether a process is up and, with `serving`, its TensorFlow server too.

        Without a link, only a server shows. A process is then taken to be up.
        """
        if self._proxy is None and not serving:
            return True
        try:
            address = self._proxy or (place.host, place.port)
            with socket.create_connection(address, _PROBE_SECONDS) as probe:
                if self._proxy is None:
                    return True
                alias = self.addresses[place.role][place.number]
                probe.sendall(f"CONNECT {alias} HTTP/1.0\r\n\r\n".encode())
                status = int(probe.recv(len("HTTP/1.0 200"))[-3:] or link.UNREACHABLE)
        except OSError:
            return False
        if status == link.WRONG_KEY:
            raise DataprepError(
                f"{place.name.capitalize()} at {place.address} has another key than this "
                f"process. {link.KEY_REMEDY}"
            )
        return status == link.CONNECTED or (status == link.NOT_STARTED and not serving)

    def wait_for(self, places: Iterable[Cluster], *, serving: bool = True) -> None:
        """Wait until each of these processes answers, or raise after the timeout."""
        deadline = time.monotonic() + self.timeout
        for place in places:
            while not self.answers(place, serving=serving):
                if time.monotonic() > deadline:
                    raise DataprepError(
                        f"Nothing has answered for {place.name} at {place.address} in "
                        f"{self.timeout:g} seconds (--worker-timeout). Start it with the same "
                        "command."
                    )
                time.sleep(_POLL_SECONDS)

    def _start_link(self, public: socket.socket, private_port: int, peering: Peering) -> None:
        places, members = self.cluster.places(*sorted(self.addresses)), []
        for place, alias in zip(places, _ALIASES.hosts(), strict=False):
            members.append(link.Endpoint(place.name, place.host, place.port, str(alias)))
            # The port tells TensorFlow where to listen. In a peer's address it means nothing.
            self.addresses[place.role][place.number] = f"{alias}:{private_port}"
        settings = {
            "members": members,
            "own": places.index(self.cluster),
            "private_port": private_port,
            "key": peering.key,
            "check_hosts": peering.from_tf_config,
        }
        public.listen(socket.SOMAXCONN)
        with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as proxy:
            self._proxy = proxy.getsockname()
            listeners = (public.fileno(), proxy.fileno())
            outlet, inlet = os.pipe()  # The inlet stays open for as long as this process lives.
            command = [sys.executable, "-I", "-S", link.__file__, *map(str, listeners)]
            _links.append(
                subprocess.Popen(
                    command, stdin=outlet, stdout=subprocess.DEVNULL, pass_fds=listeners
                )
            )
            os.close(outlet)
            with open(inlet, "w", closefd=False) as orders:
                print(json.dumps(settings), file=orders)
            _route_aliases(proxy.getsockname()[1])


def _route_aliases(port: int) -> None:
    """Have gRPC reach the aliases through the link on this port, and through no other proxy."""
    direct = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    os.environ.update(
        GRPC_ADDRESS_HTTP_PROXY=f"127.0.0.1:{port}",
        GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES=str(_ALIASES),
        no_grpc_proxy=f"{_ALIASES},{direct}",
    )
