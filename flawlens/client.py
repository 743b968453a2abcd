"""A small typed client for the REST API."""

import io
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx2
from pydantic import TypeAdapter, ValidationError

from flawlens.archive import unzip_bundle, zip_bundle
from flawlens.bundle import Bundle
from flawlens.errors import FlawlensError
from flawlens.records import BatchItem, ErrorBody, FinalVerdict, LogEntry, ModelState, Page, Record, Summary

RETRIED_STATUSES = (429, 502, 503, 504)
FIRST_PAUSE_SECONDS = 0.2

Photo = bytes | str | Path


class ServiceError(FlawlensError):
    """`status` is None if the service could not be reached."""

    def __init__(self, message: str, status: int | None = None, code: str = "unreachable") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Client:
    """Posts and reads are retried. Each post has an idempotency key, so a retry is recorded once."""

    def __init__(self, url: str, key: str, *, timeout: float = 30, retries: int = 5) -> None:
        self._http = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=timeout)
        self._retries = retries

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def inspect(
        self,
        model: str,
        photo: Photo,
        *,
        part: str | None = None,
        lot: str | None = None,
        station: str | None = None,
        captured_at: datetime | None = None,
        idempotency_key: str | None = None,
    ) -> Record:
        details = _query({"part": part, "lot": lot, "station": station, "captured_at": captured_at})
        body = self._post_photos(model, "inspections", idempotency_key, content=_read(photo), params=details)
        return Record.model_validate_json(body)

    def inspect_batch(
        self,
        model: str,
        photos: Sequence[Photo],
        *,
        parts: Sequence[str] = (),
        lot: str | None = None,
        station: str | None = None,
        idempotency_key: str | None = None,
    ) -> list[BatchItem]:
        """An item for each photo, in order. Check each one's `error`."""
        files = [("image", (str(position), _read(photo))) for position, photo in enumerate(photos)]
        details = _query({"lot": lot, "station": station})
        body = self._post_photos(model, "batches", idempotency_key, files=files, data={"part": parts}, params=details)
        return TypeAdapter(list[BatchItem]).validate_json(body)

    def get(self, inspection_id: str) -> Record:
        return Record.model_validate_json(self._call("GET", _part_path(inspection_id)))

    def heatmap(self, inspection_id: str) -> bytes:
        return self._call("GET", _part_path(inspection_id, "/heatmap.png"))

    def log(self, inspection_id: str) -> list[LogEntry]:
        return TypeAdapter(list[LogEntry]).validate_json(self._call("GET", _part_path(inspection_id, "/interventions")))

    def search(self, **filters: str | bool | datetime) -> Iterator[Summary]:
        """Newest first, through every page. The filters are those of GET /v1/inspections."""
        before = None
        while True:
            query = _query({**filters, "limit": 500, "before": before})
            page = Page.model_validate_json(self._call("GET", "/v1/inspections", params=query))
            yield from page.items
            if (before := page.next) is None:
                return

    def intervene(self, inspection_id: str, concepts: Mapping[str, bool | None], revision: int | None = None) -> Record:
        body = {"concepts": dict(concepts), "revision": revision}
        return Record.model_validate_json(self._call("POST", _part_path(inspection_id, "/interventions"), json=body))

    def review(
        self, inspection_id: str, verdict: FinalVerdict, note: str | None = None, revision: int | None = None
    ) -> Record:
        body = {"verdict": verdict, "note": note, "revision": revision}
        return Record.model_validate_json(self._call("POST", _part_path(inspection_id, "/review"), json=body))

    def image(self, inspection_id: str) -> bytes:
        return self._call("GET", _part_path(inspection_id, "/image"))

    def model(self, name: str) -> ModelState:
        models = TypeAdapter(list[ModelState]).validate_json(self._call("GET", "/v1/models"))
        if not (found := [model for model in models if model.name == name]):
            served = ", ".join(model.name for model in models) or "none"
            raise ServiceError(f"No model is named '{name}'. Being served: {served}", 404, "not_found")
        return found[0]

    def download_bundle(self, model: str, version: str, folder: Path) -> Bundle:
        return unzip_bundle(io.BytesIO(self._call("GET", _model_path(model, f"bundles/{quote(version)}"))), folder)

    def propose_bundle(self, model: str, bundle: Bundle) -> ModelState:
        """Offer an adapted version. The answer says which version is live now."""
        request = {"content": zip_bundle(bundle), "headers": {"Content-Type": "application/zip"}}
        return ModelState.model_validate_json(self._call("POST", _model_path(model, "candidates"), **request))

    def _post_photos(self, model: str, route: str, key: str | None, **request: Any) -> bytes:
        headers = {"Idempotency-Key": quote(key or uuid.uuid4().hex)}
        return self._call("POST", _model_path(model, route), headers=headers, **request)

    def _call(self, method: str, path: str, **request: Any) -> bytes:
        may_repeat = method == "GET" or "headers" in request
        for attempt in range(self._retries + 1 if may_repeat else 1):
            time.sleep(attempt and FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
            try:
                response = self._http.request(method, path, **request)
            except httpx2.TransportError as error:
                failure = ServiceError(f"{self._http.base_url} cannot be reached: {error}")
                continue
            if response.is_success:
                return response.content
            failure = _failure(response)
            if response.status_code not in RETRIED_STATUSES:
                break
        raise failure


def _failure(response: httpx2.Response) -> ServiceError:
    try:
        problem = ErrorBody.model_validate_json(response.content).error
    except ValidationError:  # a proxy's own page
        return ServiceError(f"The service answered {response.status_code}", response.status_code, "unexpected")
    return ServiceError(problem.message, response.status_code, problem.code)


def _model_path(name: str, route: str) -> str:
    return f"/v1/models/{quote(name, safe='')}/{route}"


def _part_path(inspection_id: str, suffix: str = "") -> str:
    return f"/v1/inspections/{quote(inspection_id, safe='')}{suffix}"


def _read(photo: Photo) -> bytes:
    return photo if isinstance(photo, bytes) else Path(photo).read_bytes()


def _query(values: Mapping[str, object]) -> dict[str, object]:
    """A time without a zone is this machine's local time, as in the rest of Python."""
    return {
        name: value.astimezone().isoformat() if isinstance(value, datetime) else value
        for name, value in values.items()
        if value is not None
    }
