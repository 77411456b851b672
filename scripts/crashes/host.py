"""Running programs, and keeping this process's mounts and orphans to itself."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PATIENCE = 120
CLONE_NEWNS = 0x20000
PR_SET_CHILD_SUBREAPER = 36


class Broken(Exception):
    """A promise was not kept, or the check itself could not run."""


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE)
    if done.returncode != 0:
        raise Broken(f"`{' '.join(map(str, command))}` exited {done.returncode}: {done.stderr.decode().strip()}")
    return done.stdout.decode()


def isolate() -> None:
    """Gives this process a mount namespace of its own, and makes it the parent of its orphans."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(CLONE_NEWNS) != 0:
        raise Broken(f"cannot make a mount namespace ({os.strerror(ctypes.get_errno())}); run this as root")
    run("mount", "--make-rprivate", "/")
    if libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise Broken(f"cannot become a subreaper ({os.strerror(ctypes.get_errno())})")


def wait_for_orphans() -> None:
    """What a killed run started, or a background deleter, would keep a disk in use."""
    deadline = time.monotonic() + PATIENCE
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.002)
        raise Broken(f"a process is left after {PATIENCE} s")


@contextmanager
def private_memory() -> Iterator[Path]:
    """A tmpfs that only this process and its children see, and that goes with them however they end."""
    isolate()
    with tempfile.TemporaryDirectory(prefix="check-crashes-") as top:
        run("mount", "-t", "tmpfs", "tmpfs", top)
        try:
            yield Path(top).resolve()
        finally:
            run("umount", "--lazy", top)
