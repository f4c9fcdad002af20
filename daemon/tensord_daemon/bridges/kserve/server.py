"""uvicorn, set up for the bridge."""

import asyncio
import signal
import socket
from collections.abc import Callable

import uvicorn
import uvloop

from tensord_daemon.bridges.kserve.app import Application
from tensord_daemon.bridges.kserve.connection import IDLE_SECONDS, Connection
from tensord_daemon.bridges.kserve.repository import Repository

_GRACE_SECONDS = 10


def serve(
    listener: socket.socket, application: Application, repository: Repository, on_ready: Callable[[], None]
) -> None:
    """Until SIGTERM or SIGINT. Requests in flight are then answered first."""
    server = uvicorn.Server(
        uvicorn.Config(
            application,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )

    async def main() -> None:
        refreshing = asyncio.create_task(repository.keep_fresh())
        try:
            await server.serve([listener])
        finally:
            refreshing.cancel()
            repository.close()

    # uvicorn raises the signal again when it has stopped, for whichever handler it found.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    on_ready()
    uvloop.run(main())
