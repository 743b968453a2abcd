"""Asking an OpenAI-compatible endpoint for JSON, with retries and a cache of the replies."""

import base64
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from flawlens.bundle import checksum
from flawlens.errors import FlawlensError
from flawlens.images import decode, encode_bare
from flawlens.parallel import parallel_map

Reply = TypeVar("Reply", bound=BaseModel)
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

LONGEST_SIDE = 896  # what Gemma 3 reads
TIMEOUT = httpx2.Timeout(600, connect=10)
SENDS, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 6, 0.5, 60
# The first try is repeatable. A second at the same temperature would only repeat a bad reply.
TEMPERATURES = (0, 0.3, 0.6)
MOST_TOKENS = 2048
FAILURES_IN_A_ROW = 8


class EndpointError(FlawlensError):
    """No other photo would fare better, so the run stops."""


class _TransientError(Exception):
    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.wait = min(float(retry_after), LONGEST_PAUSE_SECONDS) if retry_after.isdecimal() else 0


class _Message(BaseModel):
    content: str


class _Choice(BaseModel):
    message: _Message


class _Completion(BaseModel):
    choices: list[_Choice]


def _pause(state: RetryCallState) -> float:
    asked: float = getattr(state.outcome and state.outcome.exception(), "wait", 0)
    return asked or wait_random_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)(state)


def _completions_url(endpoint: str) -> httpx2.URL:
    try:
        url = httpx2.URL(endpoint)
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise EndpointError("The endpoint must be a URL, such as http://localhost:11434/v1")
    return url.copy_with(path=f"{url.path.rstrip('/').removesuffix('/chat/completions') or '/v1'}/chat/completions")


def _data_uri(photo: Path) -> str:
    content = encode_bare(decode(photo).convert("RGB"), LONGEST_SIDE, "JPEG", quality=92)
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"


class Chat:
    def __init__(self, endpoint: str, model: str, key: str | None, cache: Path, concurrency: int) -> None:
        self.model, self._cache, self._concurrency = model, cache, concurrency
        self._url = _completions_url(endpoint)
        # Redirects are not followed, and a proxy from the environment gets only what it cannot read.
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT,
            trust_env=self._url.scheme == "https",
        )
        self._counting, self._failures = threading.Lock(), 0
        self.last_failure = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def map(self, work: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
        return parallel_map(work, items, self._concurrency)

    def ask(self, prompt: str, shape: type[Reply], photo: Path | None = None) -> Reply | None:
        """None if no reply had the right shape."""
        image = [{"type": "image_url", "image_url": {"url": _data_uri(photo)}}] if photo else []
        schema = {"name": shape.__name__, "strict": True, "schema": shape.model_json_schema()}
        request = {
            "model": self.model,
            "messages": [{"role": "user", "content": [*image, {"type": "text", "text": prompt}]}],
            "response_format": {"type": "json_schema", "json_schema": schema},
            "max_tokens": MOST_TOKENS,
        }
        stored = self._cache / f"{checksum(json.dumps(request).encode())}.json"
        try:
            remembered = shape.model_validate_json(stored.read_bytes())
            self._failures = 0  # the photos that failed last time are not a row of failures
            return remembered
        except (FileNotFoundError, ValidationError):  # not asked yet, or cut off by a crash
            self._cache.mkdir(exist_ok=True)
        reply = self._ask(request, shape)
        if reply is not None:
            stored.write_text(reply.model_dump_json(by_alias=True), encoding="utf-8")
        return reply

    def _ask(self, request: dict[str, Any], shape: type[Reply]) -> Reply | None:
        self._check_alive()
        reply = None
        for temperature in TEMPERATURES:
            if (response := self._send({**request, "temperature": temperature})) is None:
                break
            try:
                text = _Completion.model_validate_json(response).choices[0].message.content
                # A server that ignores the schema often wraps the object in a code fence.
                reply = shape.model_validate_json(text[text.find("{") : text.rfind("}") + 1])
                break
            except (ValidationError, IndexError):
                self.last_failure = "its reply did not fit the schema"
        with self._counting:
            self._failures = 0 if response is not None else self._failures + 1
        return reply

    def _check_alive(self) -> None:
        if self._failures >= FAILURES_IN_A_ROW:
            raise EndpointError(f"The endpoint failed {FAILURES_IN_A_ROW} times in a row: {self.last_failure}")

    def _send(self, request: dict[str, Any]) -> bytes | None:
        retrying = Retrying(
            retry=retry_if_exception_type(_TransientError), stop=stop_after_attempt(SENDS), wait=_pause, reraise=True
        )
        try:
            return retrying(self._post, request)
        except _TransientError as error:
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise EndpointError(f"{self._url.host} cannot be reached: {error}. Run again to resume.") from error
            self.last_failure = str(error)
            return None

    def _post(self, request: dict[str, Any]) -> bytes | None:
        try:
            response = self._http.post(self._url, json=request)
        except httpx2.TransportError as error:
            raise _TransientError(str(error) or type(error).__name__) from error
        if response.is_success:
            return response.content
        cause = f"it answered {response.status_code} {response.text[:200]!r}"
        if response.status_code in (408, 429) or response.is_server_error:
            raise _TransientError(cause, response.headers.get("retry-after", ""))
        if response.status_code not in (400, 413, 422):
            raise EndpointError(f"The endpoint refused '{self.model}': {cause}. Check the URL, the name and the key.")
        self.last_failure = cause
        return None
