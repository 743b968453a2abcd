"""Every request passes here before its body is read: who is calling, and how much may they send?"""

import asyncio
import hmac
import logging
import time

from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import error_response
from app.keys import Caller, digest
from app.refusals import ForbiddenError, TooLargeError, UnauthorizedError
from app.services import Services
from app.settings import MEGABYTE

logger = logging.getLogger(__name__)

LOGGED_STATUSES = (401, 403, 408, 413, 422)
SESSION_COOKIE = "flawlens_session"
CSRF_HEADER = "X-CSRF-Token"
MAX_JSON_BYTES = 64_000
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def csrf_token(session: str) -> str:
    return digest(f"csrf:{session}")


class Gate:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-cache" if path.startswith("/static/") else "no-store")
                route = getattr(scope.get("route"), "name", "none")
                self._services.metrics.requests.labels(route, message["status"]).observe(time.perf_counter() - started)
                if message["status"] in LOGGED_STATUSES:
                    logger.warning("request refused", extra={"status": message["status"], "path": path})
            await send(message)

        request, path = HTTPConnection(scope), scope["path"]
        is_upload = path.startswith("/v1/models/") and path.endswith(("/inspections", "/batches", "/candidates"))
        limit = int(self._services.settings.max_upload_mb * MEGABYTE) if is_upload else MAX_JSON_BYTES
        app: ASGIApp = RequestBodyLimitMiddleware(self._app, limit)  # for bodies of undeclared length
        try:
            if self._services.database.is_shared and not path.startswith(("/static/", "/healthz")):
                await asyncio.to_thread(self._admit, request)
                await asyncio.to_thread(self._services.registry.sync)  # what one replica acknowledged holds on all
            else:  # a read never waits in WAL mode, and is quicker than a thread hop
                self._admit(request)
            if int(request.headers.get("content-length", 0)) > limit:
                raise TooLargeError(f"The request is larger than {limit:,} bytes.")
        except Exception as error:
            app = error_response(error)
        return await app(scope, receive, send_with_headers)

    def _admit(self, request: HTTPConnection) -> None:
        path = request.scope["path"]
        if path.startswith("/v1/") or path == "/metrics":
            request.state.caller = self._identify(request)

    def _identify(self, request: HTTPConnection) -> Caller:
        keyring = self._services.keyring
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if caller := keyring.caller_for_key(key.strip()):
                return caller
            raise UnauthorizedError("This key is unknown or revoked.")
        session = request.cookies.get(SESSION_COOKIE, "")
        if not session or not (caller := keyring.caller_for_session(session)):
            raise UnauthorizedError("Send 'Authorization: Bearer KEY', or sign in.")
        if request.scope["method"] not in ("GET", "HEAD"):
            check_csrf(request)
        return caller


def check_csrf(request: HTTPConnection) -> None:
    expected = csrf_token(request.cookies.get(SESSION_COOKIE, ""))
    if not hmac.compare_digest(request.headers.get(CSRF_HEADER, "").encode(), expected.encode()):
        raise ForbiddenError("This page is out of date. Reload it.")
