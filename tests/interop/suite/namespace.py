"""A network namespace that has only loopback, so that nothing in it can reach anything else.

As a program, this file holds the namespace until its input ends. It gives a socket of the namespace
to whoever connects to its Unix socket, and that is how the runner reaches the servers inside.
"""

import fcntl
import socket
import struct
import sys
import threading

SOCKET_NAME = "namespace.sock"

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def new_socket(holder: str) -> socket.socket:
    """A TCP socket from the holder that listens at this path."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(holder)
        _, (descriptor,), _, _ = socket.recv_fds(connection, 1, 1)
    return socket.socket(fileno=descriptor)


def _give_sockets(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection, socket.socket() as gift:
            socket.send_fds(connection, [b"."], [gift.fileno()])


def _hold() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    listener = socket.create_server(SOCKET_NAME, family=socket.AF_UNIX)
    threading.Thread(target=_give_sockets, args=(listener,), daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _hold()
