"""A tree's names, modes, bytes and times, to compare."""

import os
import stat
from pathlib import Path

from crashes.host import Broken

# Mode, bytes and mtime by path. A directory has only a mode.
Snapshot = dict[str, tuple[int, bytes, int]]


def snapshot(top: str | Path, prefix: str = "") -> Snapshot:
    found: Snapshot = {}
    for entry in list(os.scandir(top)):
        status = entry.stat(follow_symlinks=False)
        if stat.S_ISREG(status.st_mode):
            descriptor = os.open(entry.path, os.O_RDONLY)
            found[prefix + entry.name] = (status.st_mode, os.read(descriptor, status.st_size + 1), status.st_mtime_ns)
            os.close(descriptor)
        else:
            found[prefix + entry.name] = (status.st_mode, b"", 0)
            if stat.S_ISDIR(status.st_mode):
                found |= snapshot(entry.path, f"{prefix}{entry.name}/")
    return found


def without_times(tree: Snapshot) -> Snapshot:
    return {path: (mode, data, 0) for path, (mode, data, _) in tree.items()}


def require_same(found: Snapshot, expected: Snapshot, what: str) -> None:
    if found != expected:
        paths = sorted(path for path in found | expected if found.get(path) != expected.get(path))
        shown = "".join(f"\n  {path}: {found.get(path)!s:.80}, not {expected.get(path)!s:.80}" for path in paths[:5])
        raise Broken(f"{what}: {len(paths)} paths differ{shown}")
