"""The link: a process beside each TensorFlow, through which only this job's processes reach it.

    TensorFlow -> its link -> the network -> the peer's link -> the peer's TensorFlow

TensorFlow asks its link for a peer with HTTP's CONNECT. The two links prove to each other that
they know the job's key, without sending it. From then on the kernel splices the bytes from socket
to socket, so they never enter Python.

It is a process because TensorFlow holds the interpreter's lock while it connects. It runs this
file alone, with only the standard library, and ends when its standard input closes.
"""

import contextlib
import fcntl
import functools
import hmac
import ipaddress
import json
import os
import resource
import secrets
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

_MAGIC = b"dataprep link 1\n"
_NONCE_BYTES = 16
_HELLO = struct.Struct("!I16s32s")  # The caller's place among the members, its nonce, its proof.
_VERDICT = struct.Struct("!H32s")  # A status, and the proof of the link that was called.
_GREETING_SECONDS = 10
_SECONDS_TO_DRAIN = 5
_PIPE_BYTES = 1 << 18
_REMEMBERED_WARNINGS = 1000

# What a link answers when it is asked for a peer.
CONNECTED = HTTPStatus.OK
NOT_STARTED = HTTPStatus.SERVICE_UNAVAILABLE  # The peer's link is there, and its TensorFlow isn't.
WRONG_KEY = HTTPStatus.UNAUTHORIZED
WRONG_HOST = HTTPStatus.FORBIDDEN
UNREACHABLE = HTTPStatus.BAD_GATEWAY

KEY_REMEDY = "Give all the processes of a job the same DATAPREP_JOB_KEY and the same cluster."
_HOST_REMEDY = (
    "List each host in TF_CONFIG by the address that its connections come from or, on a network "
    "that you trust, add --open-ports."
)
_STRANGER_REMEDY = (
    "If it belongs to this job, run the same dataprep there, and give --open-ports to all the "
    "processes or to none."
)


class Endpoint(NamedTuple):
    """A process of the job: its name in messages, its address, and the host that stands for it."""

    name: str
    host: str
    port: int
    alias: str


class Link:
    """The link of `members[own]`, whose TensorFlow listens on `private_port` of this machine."""

    def __init__(
        self, members: list[list], own: int, private_port: int, key: str, check_hosts: bool
    ) -> None:
        self._members = [Endpoint(*one) for one in members]
        self._by_alias = {member.alias: number for number, member in enumerate(self._members)}
        self._own, self._private_port = own, private_port
        self._key, self._check_hosts = os.fsencode(key), check_hosts

    def receive(self, caller: socket.socket) -> None:
        """Pass a connection from the network on to TensorFlow, if it comes from this job."""
        source = _plain(caller.getpeername()[0])
        nonce = secrets.token_bytes(_NONCE_BYTES)
        try:
            caller.sendall(_MAGIC + nonce)
            _expect_magic(caller)
            number, theirs, proof = _HELLO.unpack(_read(caller, _HELLO.size))
        except OSError:
            _warn(f"Refused {source}, which is not a process of this job. {_STRANGER_REMEDY}")
            return
        sign = functools.partial(self._sign, number, self._own, nonce + theirs)
        if number >= len(self._members) or not hmac.compare_digest(proof, sign(b"caller")):
            _warn(f"Refused {source}, which doesn't have this job's key. {KEY_REMEDY}")
            caller.sendall(_VERDICT.pack(WRONG_KEY, b""))
        elif self._check_hosts and source not in _resolve(self._members[number].host):
            name, host, *_ = self._members[number]
            _warn(f"Refused {source}, as {name} is listed at {host}. {_HOST_REMEDY}")
            caller.sendall(_VERDICT.pack(WRONG_HOST, b""))
        else:
            with socket.socket() as server:
                status = self._call_tensorflow(server)
                caller.sendall(_VERDICT.pack(status, sign(b"called")))
                if status == CONNECTED:
                    _relay(caller, server)

    def forward(self, client: socket.socket) -> None:
        """Connect this process's TensorFlow to the member that its CONNECT request names."""
        with client.makefile("rb", buffering=0) as request:
            alias = request.readline(200).removeprefix(b"CONNECT ").partition(b":")[0]
            while request.readline(200).strip():
                pass
        number = self._by_alias.get(alias.decode("latin-1"))
        with contextlib.ExitStack() as stack:
            status = UNREACHABLE
            if number == self._own:
                peer = stack.enter_context(socket.socket())
                status = self._call_tensorflow(peer)
            elif number is not None:
                with contextlib.suppress(OSError):
                    peer = stack.enter_context(self._dial(self._members[number]))
                    status = self._greet(peer, number)
            client.sendall(b"HTTP/1.0 %d dataprep\r\n\r\n" % status)
            if status == CONNECTED:
                _relay(client, peer)

    def _call_tensorflow(self, server: socket.socket) -> HTTPStatus:
        server.settimeout(_GREETING_SECONDS / 2)
        return NOT_STARTED if server.connect_ex(("127.0.0.1", self._private_port)) else CONNECTED

    def _dial(self, member: Endpoint) -> socket.socket:
        """Connect to a member's link, from this process's listed address if this machine has it."""
        dial = functools.partial(
            socket.create_connection, (member.host, member.port), _GREETING_SECONDS
        )
        # Of a machine's several addresses, the route to the member may well prefer another.
        for source in _resolve(self._members[self._own].host) if self._check_hosts else ():
            with contextlib.suppress(OSError):
                return dial(source_address=(source, 0))
        return dial()

    def _greet(self, peer: socket.socket, number: int) -> HTTPStatus:
        member, nonce = self._members[number], secrets.token_bytes(_NONCE_BYTES)
        where = f"{member.name.capitalize()} at {member.host}:{member.port}"
        try:
            _expect_magic(peer)
        except _StrangerError:
            _warn(f"{where} doesn't answer as a process of this job does. {_STRANGER_REMEDY}")
            raise
        sign = functools.partial(self._sign, self._own, number, _read(peer, _NONCE_BYTES) + nonce)
        peer.sendall(_MAGIC + _HELLO.pack(self._own, nonce, sign(b"caller")))
        status, proof = _VERDICT.unpack(_read(peer, _VERDICT.size))
        if status == WRONG_HOST:
            _warn(f"{where} refused this host's address. {_HOST_REMEDY}")
            return WRONG_HOST
        if not hmac.compare_digest(proof, sign(b"called")):
            return WRONG_KEY
        return CONNECTED if status == CONNECTED else NOT_STARTED

    def _sign(self, caller: int, called: int, nonces: bytes, side: bytes) -> bytes:
        """Make a proof that serves for one side of one connection between these two members."""
        return hmac.digest(self._key, struct.pack("!II", caller, called) + nonces + side, "sha256")


class _StrangerError(ConnectionError):
    """The other end of a connection sent something that no link would."""


def _expect_magic(connection: socket.socket) -> None:
    if _read(connection, len(_MAGIC)) != _MAGIC:
        raise _StrangerError


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


def _plain(address: str) -> str:
    """Spell an IP address in one way: without its zone, and as IPv4 if it only wraps one."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def _resolve(host: str) -> list[str]:
    """Look up a host's addresses anew, since a pod that is replaced gets others."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [_plain(str(one[4][0])) for one in found]


@functools.lru_cache(_REMEMBERED_WARNINGS)
def _warn(message: str) -> None:
    """Log a message once, however often the peer tries again."""
    sys.stderr.write(f"Warning: {message}\n")


def _relay(first: socket.socket, second: socket.socket) -> None:
    """Move bytes both ways until both sides have closed."""
    for one in (first, second):
        one.settimeout(None)
        one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that vanishes sends nothing, and its threads would stay for ever.
        one.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    back = threading.Thread(target=_splice, args=(second, first), daemon=True)
    back.start()
    _splice(first, second)
    back.join()


def _splice(source: socket.socket, target: socket.socket) -> None:
    outlet, inlet = os.pipe()
    with contextlib.suppress(OSError):  # Past the user's quota, the default size serves.
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with contextlib.suppress(OSError):
        while waiting := os.splice(source.fileno(), inlet, 1 << 30):
            while waiting:
                waiting -= os.splice(outlet, target.fileno(), waiting)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    os.close(outlet)
    os.close(inlet)


def _accept(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    def serve(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_GREETING_SECONDS)
            handle(connection)

    while listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        try:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()
        except (OSError, RuntimeError):  # Out of files or threads, until some connections end.
            time.sleep(0.05)


def _main(public: socket.socket, proxy: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the owner, and so this.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    link = Link(**json.loads(sys.stdin.readline()))
    for listener, handle in ((public, link.receive), (proxy, link.forward)):
        threading.Thread(target=_accept, args=(listener, handle), daemon=True).start()
    sys.stdin.read()
    for listener in (public, proxy):
        listener.shutdown(socket.SHUT_RDWR)  # A process that replaces the owner needs the port.
    # A peer may still be waiting for the last bytes that the owner sent.
    deadline = time.monotonic() + _SECONDS_TO_DRAIN
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.01)


if __name__ == "__main__":
    _main(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]))
