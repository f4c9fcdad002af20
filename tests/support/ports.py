"""TCP ports for servers that must be told theirs, or that must have the same one after a restart."""

import contextlib
import socket


@contextlib.contextmanager
def reserved_port():
    """Bound on loopback but not listening, so connections are refused until a server listens there.

    The kernel gives it to nobody who asks for any port. A server that names it, with SO_REUSEADDR, may have it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
