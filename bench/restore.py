"""Putting a cached tree back as it was after a job.

What to put back is noted beside the tree before the job starts, so the next run mends what a killed one left.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from host import run_as_owner
from model import Job


@contextmanager
def borrowed(tree: Path, job: Job) -> Iterator[None]:
    """Set `tree` up for `job`, and restore it afterwards."""
    edits = {name: version(tree / name) for name in job.edits}
    partial = beside(tree, "borrowing")
    partial.write_text(json.dumps({"creates": job.creates, "edits": edits, "undo": job.undo}))
    partial.rename(beside(tree, "borrowed"))
    try:
        if job.without_git:
            (tree / ".git").rename(beside(tree, "git"))
        if job.prepare:
            run_as_owner(job.prepare, tree)
        yield
    finally:
        restore(tree)


def restore_all(cache: Path) -> None:
    for note in cache.glob("*.borrowed"):
        if note.with_suffix("").exists():
            restore(note.with_suffix(""))
        else:
            note.unlink()


def restore(tree: Path) -> None:
    note = json.loads(beside(tree, "borrowed").read_text())
    if beside(tree, "git").exists():
        beside(tree, "git").rename(tree / ".git")
    if note["undo"]:
        run_as_owner(note["undo"], tree)
    if note["creates"]:
        run_as_owner("xargs -0 rm -rf --", tree, "\0".join(note["creates"]))
    edited = {name: old for name, old in note["edits"].items() if version(tree / name) != old}
    if edited:
        names = "".join(f"{name}\0" for name in edited)
        run_as_owner("rm -f .git/index.lock; git checkout-index --force -z --stdin", tree, names)
        for name, (mtime, *_) in edited.items():
            os.utime(tree / name, ns=(mtime, mtime))
        # Or every later `git status` would read these files again.
        run_as_owner("git update-index -z --stdin", tree, names)
    beside(tree, "borrowed").unlink()


def fingerprint(tree: Path, job: Job) -> list[list[int]]:
    """Differs once `job` has written to the real tree."""
    return [version(path) for path in (tree, *(tree / name for name in (*job.creates, *job.edits)))]


def version(path: Path) -> list[int]:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return []
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_size]


def beside(tree: Path, suffix: str) -> Path:
    return tree.with_name(f"{tree.name}.{suffix}")
