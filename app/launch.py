"""Starting the server: take the port, load the models, say where to go."""

import logging
import socket
import sys

import uvicorn
from pythonjsonlogger.json import JsonFormatter

from app.keys import FIRST_KEY_NAME
from app.server import create_app
from app.services import Services
from app.settings import Settings
from flawlens.bundle import MANIFEST
from flawlens.errors import FlawlensError

GRACE_SECONDS = 20
# Longer than clients and proxies keep idle connections, so they never reuse one that is being closed.
KEEP_ALIVE_SECONDS = 75


def log_as_json() -> None:
    handler = logging.StreamHandler(sys.stderr)
    names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(JsonFormatter("{levelname}{name}{message}", style="{", rename_fields=names, timestamp="time"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("app").setLevel(logging.INFO)


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise FlawlensError(f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}") from error


class Launch:
    def __init__(self, settings: Settings) -> None:
        if not settings.models.is_dir() and not settings.database_url:
            raise FlawlensError(f"{settings.models}: no such models folder")
        if (settings.models / MANIFEST).is_file():
            raise FlawlensError(f"{settings.models} is a bundle; give --models the folder that holds it")
        self._socket = listen(settings)
        self._app = create_app(settings)
        self.services: Services = self._app.state.services
        registry = self.services.registry
        if registry.problems and not registry.names():
            raise FlawlensError(next(iter(registry.problems.values())))
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    def run(self, sign_in_link: bool = False) -> None:
        services = self.services
        for problem in services.registry.problems.values():
            print(f"Not loaded: {problem}")
        print(f"Serving {', '.join(services.registry.names()) or 'no model yet'} at {self.url}")
        if new_key := services.keyring.make_first_key():
            print(f"The admin key, shown this once: {new_key}")
        if sign_in_link or new_key:
            print(f"Sign in: {self.url}/sign-in?token={services.keyring.open_session(FIRST_KEY_NAME)}")
        sys.stdout.flush()
        log_as_json()
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,  # the gate logs refusals, without the query, which can hold a sign-in token
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        uvicorn.Server(config).run([self._socket])
