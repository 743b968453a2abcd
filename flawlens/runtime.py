"""A thin wrapper around ONNX Runtime."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from flawlens.errors import BundleError, FlawlensError

CPU_PROVIDER = "CPUExecutionProvider"
CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def available_cpus(cgroup_limit: Path = CGROUP_CPU_LIMIT) -> int:
    """ONNX Runtime counts the host's cores, which oversubscribes a container with a quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = cgroup_limit.read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


class Graph:
    """An ONNX model with one input. It is safe to run from several threads."""

    def __init__(self, model: bytes, threads: int = 1, provider: str = CPU_PROVIDER) -> None:
        available = onnxruntime.get_available_providers()
        if provider not in available:
            raise FlawlensError(f"ONNX Runtime has no provider '{provider}'; it has {', '.join(available)}")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Threads spin between operators, which is faster, but sleep between images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=[provider])
        except Exception as error:  # its error types have no common base
            raise BundleError(f"ONNX Runtime cannot load the model: {error}") from error
        self.outputs = [output.name for output in self._session.get_outputs()]
        self._input = self._session.get_inputs()[0].name

    def run(self, outputs: Sequence[str], batch: NDArray[Any]) -> list[NDArray[Any]]:
        results: list[NDArray[Any]] = self._session.run(outputs, {self._input: batch})
        return results
