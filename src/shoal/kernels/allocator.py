"""Keeps glibc from returning a step's memory to the system, only to fault it in again."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_USER_SETTINGS = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_"}


def keep_freed_memory() -> None:
    """The setting is the whole process's, so one that the user made in the environment stands."""
    if platform.libc_ver()[0] == "glibc" and not _USER_SETTINGS & set(os.environ):
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available_memory() -> int:
    """A container or a batch job may be allowed less than its host has."""
    found = [psutil.virtual_memory().available]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # no such file, or no limit
                limit = int(Path(f"/sys/fs/cgroup/{controllers}{folder}/{name}").read_text())
                found.append(limit - psutil.Process().memory_info().rss)
    return min(found)
