"""Keeps TensorFlow's server, which has no authentication, on the loopback device.

TensorFlow binds every interface whatever address it is given. Linux lets us tie its socket to a
device afterwards, but TensorFlow holds the interpreter's lock until all its peers have joined,
which may take minutes. For that time a decoy of ours shares the port, and the kernel steers every
connection from another device to the decoy, which never answers.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterator

from readers.errors import DataprepError

_SO_ATTACH_REUSEPORT_CBPF = 51
# A classic BPF program, whose result is a socket's place among those that share the port.
_STEERING = (
    (0x20, 0, 0, 0xFFFFF008),  # Load the number of the device that the packet came in by.
    (0x15, 0, 1, 1),  # If that is the loopback device,
    (0x06, 0, 0, 1),  # choose the second socket, TensorFlow's,
    (0x06, 0, 0, 0),  # and otherwise the decoy.
)


def bind_everywhere(port: int) -> socket.socket:
    """Bind a socket to `port` on every interface, in the address family that gRPC chooses."""
    try:
        with socket.socket(socket.AF_INET6) as trial:
            trial.bind(("::1", 0))
        bound = socket.socket(socket.AF_INET6)
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(("", port))
    except OSError as error:
        bound.close()
        raise DataprepError(
            f"Port {port} can't be opened: {error.strerror}. Check that nothing else uses it."
        ) from None
    return bound


class PrivatePort:
    """A port, reserved for a server that only this machine is to reach. 0 takes a free one."""

    def __init__(self, number: int = 0) -> None:
        if sys.platform != "linux":
            raise _refusal("that needs Linux")
        self._decoy = bind_everywhere(number)
        self.number: int = self._decoy.getsockname()[1]

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Wrap the start of TensorFlow's server on this port."""
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in _STEERING))
        steering = struct.pack("HP", len(_STEERING), ctypes.addressof(program))
        os.environ["TF_GRPC_REUSE_PORT"] = "true"
        with self._decoy as decoy, socket.socket() as filler:
            decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            decoy.listen(0)
            _set_option(decoy, _SO_ATTACH_REUSEPORT_CBPF, steering)
            # With its queue full the decoy drops connections, so a peer that is early tries again.
            filler.setblocking(False)
            filler.connect_ex(("127.0.0.1", self.number))
            try:
                yield
            finally:
                for listener in listening_sockets(self.number):
                    if not os.path.sameopenfile(listener.fileno(), decoy.fileno()):
                        _set_option(listener, socket.SO_BINDTODEVICE, b"lo")


def listening_sockets(port: int) -> Iterator[socket.socket]:
    """Yield a copy of each of this process's sockets that listens on `port`."""
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            copy = socket.fromfd(int(descriptor), socket.AF_INET6, socket.SOCK_STREAM)
            listens = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            address = copy.getsockname()
        except OSError:  # Another thread closed it meanwhile.
            continue
        with copy:
            if listens and isinstance(address, tuple) and address[1] == port:
                yield copy


def _set_option(listener: socket.socket, option: int, value: bytes) -> None:
    try:
        listener.setsockopt(socket.SOL_SOCKET, option, value)
    except OSError as error:
        raise _refusal(f"that needs Linux 5.7 or newer ({error.strerror})") from None


def _refusal(reason: str) -> DataprepError:
    return DataprepError(
        f"TensorFlow's port can't be kept from the network here, as {reason}. Whoever reaches "
        "that port can run code as you. Behind a firewall, add --open-ports."
    )
