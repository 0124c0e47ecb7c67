"""Serves one subject on loopback. It knows keys, not paths, so it can hand out no file."""

import secrets
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs

from trainprobe.schema.errors import TrainprobeError
from trainprobe.viewer.page import page_start
from trainprobe.viewer.subject import Subject, packed

_ADDRESS = "127.0.0.1"
# With any port, since a tunnel may come in through another. A rebound name is none of these.
_HOSTS = (_ADDRESS, "localhost", "[::1]")


class Server(ThreadingHTTPServer):
    def __init__(self, subject: Subject, port: int) -> None:
        try:
            super().__init__((_ADDRESS, port), _Handler)
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", None) or "ports go from 0 to 65535"
            raise TrainprobeError(
                f"cannot listen on port {port}: {reason}. Choose another with --port."
            ) from None
        self.subject, self.token = subject, secrets.token_urlsafe(24)
        self.lock = threading.Lock()  # subjects keep the steps that they have opened

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # or the page has gone on
            super().handle_error(request, client_address)

    @property
    def address(self) -> str:
        return f"http://{_ADDRESS}:{self.server_address[1]}/?token={self.token}"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        host = self.headers.get("Host", "").lower()
        name, _, port = host.rpartition(":")
        token = parse_qs(query).get("token", [""])[0]
        if host not in _HOSTS and not (name in _HOSTS and port.isdecimal()):
            self._send(HTTPStatus.FORBIDDEN, b"Open this server as 127.0.0.1 or localhost.")
        elif not secrets.compare_digest(token.encode(errors="replace"), self.server.token.encode()):
            self._send(HTTPStatus.FORBIDDEN, b"Open the whole address that was printed.")
        elif path == "/":
            page = page_start(self.server.subject, is_served=True).encode()
            self._send(HTTPStatus.OK, page, "text/html; charset=utf-8")
        else:
            try:
                with self.server.lock:
                    answer = packed(self.server.subject, path.removeprefix("/data/"))
            except LookupError:
                self._send(HTTPStatus.NOT_FOUND, b"There is no such part.")
            else:
                self._send(HTTPStatus.OK, answer, "application/gzip")

    def _send(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        headers = {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "X-Frame-Options": "DENY",
            "Cross-Origin-Resource-Policy": "same-origin",
        }
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A log of requests would hold the token."""
