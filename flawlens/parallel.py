from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from flawlens.runtime import available_cpus

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

MAX_THREADS = 16


class Spread(Protocol):
    """Does some work on each item, here or on a cluster, and gives the outcomes in order."""

    def __call__(self, work: Callable[[Item], Outcome], items: Iterable[Item], /) -> Iterator[Outcome]: ...


def in_turn(work: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
    return map(work, items)


def parallel_map(
    work: Callable[[Item], Outcome], items: Iterable[Item], threads: int | None = None
) -> Iterator[Outcome]:
    """In order, on every core. Unlike `Executor.map` it runs only a little ahead, so memory stays flat."""
    threads = threads or min(available_cpus(), MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Outcome]] = deque()
        try:
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:  # after a failure or Ctrl-C, nothing more is started
            pool.shutdown(cancel_futures=True)
