"""Runs a function in a fresh process, so that its time and peak memory are its own."""

import concurrent.futures
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes(peak: bool = False) -> int:
    """On Linux. Mapped files count, as far as they have been read."""
    [kilobytes] = re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
