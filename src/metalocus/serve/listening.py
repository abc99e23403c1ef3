"""The socket and the web server on it."""

import signal
import socket

import uvicorn
from fastapi import FastAPI

from metalocus.errors import InputError
from metalocus.serve.settings import Settings

GRACE_SECONDS = 120  # for a caller that has stopped reading, which would otherwise hold up a shutdown for good


def reserve(host: str, port: int, settings: Settings, *, no_auth: bool) -> socket.socket:
    """Bound before the model loads, to fail early. It takes no connection until `listen`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        settings.check_exposure(str(address[0]), no_auth=no_auth)
        reserved = socket.socket(family, kind, protocol)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({error}). Give another --host or --port.") from None
    return reserved


def address_of(reserved: socket.socket) -> str:
    host, port, *_ = reserved.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(app: FastAPI, reserved: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, and then until the replies in flight are sent. No request is logged."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=GRACE_SECONDS)
    server = uvicorn.Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again at its end, which is no failure
        signal.signal(number, server.handle_exit)
    server.run([reserved])
