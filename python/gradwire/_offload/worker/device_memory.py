"""How much memory a worker has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a line's controllers, which are empty in version 2: the folder of its groups, and their limit.
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_container_limits()])


def usable_part(total: int) -> int:
    """What tensors may take. The rest is for torch itself and for kernels' workspaces."""
    return total * 9 // 10


def _container_limits() -> Iterator[int]:
    """Those of this process's control group and of the groups above it, as Docker and Slurm set."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            (folder, file), path = _LIMIT_FILES[controllers], Path(group.lstrip("/"))
            for each in (path, *path.parents):
                # A container sees only its own group, and a group with no limit says "max".
                with contextlib.suppress(OSError, ValueError):
                    yield int((_ALL_GROUPS / folder / each / file).read_text())
