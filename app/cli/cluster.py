"""Running a command's jobs on Ray. They are the functions that a local run calls."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from flawlens.errors import FlawlensError
from flawlens.parallel import Item, Outcome, Spread

RETRIES = 5  # for a worker or machine that dies; an error in the job itself is not retried


@contextmanager
def on_ray(address: str | None, cpus_each: int, locally: Spread) -> Iterator[Spread]:
    """Inside the block, standard output may be standard error: take hold of it first."""
    if address is None:
        yield locally
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise FlawlensError(f"There is no Ray cluster at '{address}': {error}") from error

    def spread(work: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
        largest = max(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]
        task: Any = ray.remote(num_cpus=min(cpus_each, largest), max_retries=RETRIES)(_run)
        shared, running = ray.put(work), deque[Any]()

        def next_outcome() -> Any:
            try:
                return ray.get(running.popleft())
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise FlawlensError(f"Ray could not finish a job: {error}") from error

        for item in items:
            running.append(task.remote(shared, item))
            if len(running) > 4 * ray.cluster_resources().get("CPU", 1):
                yield next_outcome()
        while running:
            yield next_outcome()

    try:
        with redirect_stdout(sys.stderr):  # where Ray says that a worker has died
            yield spread
    finally:
        ray.shutdown()


def _run(work: Callable[[Item], Outcome], item: Item) -> Outcome:
    return work(item)
