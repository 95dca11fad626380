"""Runs the server under uvicorn, with limits on how long a client or a shutdown can hold it."""

from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

_SHUTDOWN_SECONDS = 3  # Requests that have no answer by then get a 503.


def build_server(app: Starlette, header_seconds: float, **settings: Any) -> uvicorn.Server:
    """`settings` are further ones for uvicorn."""

    class Impatient(H11Protocol):
        """Closes a connection whose request's headers do not arrive. uvicorn itself would wait for ever."""

        def _expect_request(self) -> None:
            last = self.cycle
            self.loop.call_later(header_seconds, lambda: self.transport.close() if self.cycle is last else None)

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._expect_request()

        def on_response_complete(self) -> None:
            self._expect_request()
            super().on_response_complete()

    config = uvicorn.Config(app, http=Impatient, timeout_graceful_shutdown=_SHUTDOWN_SECONDS, **settings)
    return uvicorn.Server(config)
