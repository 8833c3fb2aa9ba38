"""How much host memory this process may still allocate, and returning freed memory to the operating system."""

import ctypes
import mmap
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# The limit file, the usage file, and the prefix of the hierarchical counters in memory.stat.
_CGROUP_V1_NAMES = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2_NAMES = ("memory.max", "memory.current", "")

_MIN_RELEASE_BYTES = 2**19
_PRIVATE_FILE_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw-p \S+ \S+ [1-9]", re.MULTILINE)  # inode is not 0

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def get_available_bytes() -> int:
    """Return the smallest headroom under physical memory, every enclosing cgroup, RLIMIT_DATA and RLIMIT_AS."""
    headrooms = [int(psutil.virtual_memory().available), *_iter_cgroup_headroom(), *_iter_rlimit_headroom()]
    return max(0, min(headrooms))


def trim_heap() -> None:
    """Return the free pages of the C heap to the operating system. Does nothing without glibc."""
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)


def release_file_pages(address: int, byte_count: int) -> None:
    """Stop a range of a memory-mapped file from counting towards RSS and RLIMIT_DATA. Other memory is left alone.

    The range becomes read-only and reverts to the file's contents, so the caller must have finished with it.
    """
    if _LIBC is None or byte_count < _MIN_RELEASE_BYTES:
        return
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (address + byte_count) // mmap.PAGESIZE * mmap.PAGESIZE
    with suppress(OSError):
        mappings = _PRIVATE_FILE_MAPPING.findall(Path("/proc/self/maps").read_bytes())
        if any(int(low, 16) <= start and stop <= int(high, 16) for low, high in mappings):
            page_range = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
            _LIBC.madvise(*page_range, mmap.MADV_DONTNEED)
            _LIBC.mprotect(*page_range, mmap.PROT_READ)


def _iter_cgroup_headroom() -> Iterator[int]:
    try:
        lines = PROCESS_CGROUP_FILE.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, names = CGROUP_ROOT, _CGROUP_V2_NAMES
        elif "memory" in controllers.split(","):
            mount, names = CGROUP_ROOT / "memory", _CGROUP_V1_NAMES
        else:
            continue
        # An ancestor's limit also applies. In a container, the mount's root is often the process's own cgroup.
        relative_path = Path(group.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            with suppress(OSError, ValueError):  # The directory is not mounted, or the limit is "max".
                yield _read_cgroup_headroom(mount / ancestor, *names)


def _read_cgroup_headroom(directory: Path, limit_name: str, usage_name: str, counter_prefix: str) -> int:
    """Return the limit minus the usage. Page cache that no process has mapped is reclaimable, so it counts as free."""
    headroom = int((directory / limit_name).read_text()) - int((directory / usage_name).read_text())
    with suppress(OSError):
        counters = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        cached = sum(int(counters.get(counter_prefix + name, 0)) for name in ("active_file", "inactive_file"))
        mapped = int(counters.get("total_mapped_file", counters.get("file_mapped", 0)))
        headroom += max(0, cached - mapped)
    return headroom


def _iter_rlimit_headroom() -> Iterator[int]:
    if sys.platform != "linux":
        return
    process = psutil.Process()
    usage = process.memory_info()
    for resource, used_bytes in ((psutil.RLIMIT_DATA, usage.data), (psutil.RLIMIT_AS, usage.vms)):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            yield soft_limit - used_bytes
