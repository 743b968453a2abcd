"""One error shape, mapped in one place."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from sqlalchemy.exc import DataError, InternalError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app.refusals import RefusalError, UnauthorizedError
from app.rendering import render
from flawlens.errors import BundleError, FlawlensError, ImageError, ImageTooLargeError, UnknownConceptError
from flawlens.records import ErrorBody, Problem

logger = logging.getLogger(__name__)

CORE_ERRORS = (
    (ImageTooLargeError, 413, "too_large"),
    (ImageError, 422, "bad_image"),
    (UnknownConceptError, 422, "unknown_concept"),
    (BundleError, 422, "bad_bundle"),
)
STORAGE_ERRORS = (OperationalError, InternalError, PoolTimeoutError, OSError)
EXTRA_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def describe(error: Exception) -> tuple[int, Problem]:
    if isinstance(error, RefusalError):
        return error.status, Problem(code=error.code, message=str(error))
    for kind, status, code in CORE_ERRORS:
        if isinstance(error, kind):
            return status, Problem(code=code, message=_printable(str(error)))
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])
        return 422, Problem(code="bad_request", message=_printable("; ".join(faults)))
    if isinstance(error, HTTPException):
        known = {400: "bad_request", 413: "too_large"}
        code = known.get(error.status_code, HTTPStatus(error.status_code).name.lower())
        return error.status_code, Problem(code=code, message=error.detail)
    if isinstance(error, ClientDisconnect):
        return 400, Problem(code="bad_request", message="The upload was cut off.")
    if isinstance(error, DataError):  # PostgreSQL's text cannot hold one
        return 422, Problem(code="bad_request", message="The request holds a NUL character, or a number out of range.")
    if isinstance(error, STORAGE_ERRORS):
        cause = str(getattr(error, "orig", None) or getattr(error, "strerror", error)).partition("\n")[0]
        logger.error("storage failed", extra={"cause": cause})
        unsure = getattr(error, "connection_invalidated", False)
        outcome = (
            "It may have been saved; a retry with the same idempotency key is safe." if unsure else "Nothing was saved."
        )
        return 503, Problem(code="storage_failed", message=f"Storage failed. {outcome} The server's log has the cause.")
    logger.error("unexpected error", exc_info=error)
    return 500, Problem(code="internal", message="The server failed. Its log has the cause.")


def _printable(message: str) -> str:
    """JSON can carry lone surrogates, which UTF-8 cannot."""
    return message.encode(errors="replace").decode()


def error_response(error: Exception) -> JSONResponse:
    status, problem = describe(error)
    headers: Mapping[str, str] = getattr(error, "headers", None) or EXTRA_HEADERS.get(status, {})
    return JSONResponse(ErrorBody(error=problem).model_dump(), status, headers)


def handle_errors(app: FastAPI) -> None:
    async def handler(request: Request, error: Exception) -> Response:
        if isinstance(error, UnauthorizedError):  # from a page, since the gate answers for REST
            wanted = request.url.path + (f"?{request.url.query}" if request.url.query else "")
            return RedirectResponse(f"/sign-in?{urlencode({'next': wanted})}", 303)
        if "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/v1/"):
            status, problem = describe(error)
            return render(request, "error.html", status, message=problem.message)
        return error_response(error)

    expected = (
        FlawlensError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        DataError,
        *STORAGE_ERRORS,
    )
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, handler)
