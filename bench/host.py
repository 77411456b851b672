"""Running programs on this machine, apart from the user's own settings, and installing those it lacks."""

import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
PATIENCE_SECONDS = 1800
PR_SET_CHILD_SUBREAPER = 36
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def is_open(folder: Path) -> bool:
    """Whether any user can enter `folder`."""
    return all(os.access(path, os.X_OK) and path.stat().st_mode & 1 for path in (folder, *folder.parents))


ENVIRONMENT = {
    "PATH": os.environ.get("PATH", os.defpath),
    "HOME": "/nonexistent",
    "LC_ALL": "C",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
}


class BenchError(Exception):
    """The benchmark cannot go on, or a contender gave a wrong result."""


def run(argv: Sequence[str | Path], cwd: Path, stdin: str = "", env: Mapping[str, str] = ENVIRONMENT) -> str:
    """Return the stdout of `argv`, which must succeed. If it hangs or we are interrupted, end its process group."""
    pipe, command = subprocess.PIPE, shlex.join(map(str, argv))
    with subprocess.Popen(
        argv, cwd=cwd, env=env, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin.encode(), PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise BenchError(f"{command} did not end in {PATIENCE_SECONDS} s") from None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        raise BenchError(f"{command} ended with {process.returncode}:\n{stderr.decode(errors='replace')[-2000:]}")
    return stdout.decode()


def run_as_owner(script: str, tree: Path, stdin: str = "") -> str:
    """Run a shell script in `tree` as its owner, so that git trusts the repository and new files are the owner's."""
    user = [] if tree.stat().st_uid == os.geteuid() else AS_NOBODY
    return run([*user, "sh", "-ec", script], tree, stdin)


def adopt_orphans() -> None:
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise BenchError("cannot become a subreaper, so one sample's background work could slow the next")


def wait_for_orphans() -> None:
    """overlay-run deletes in the background, after it has exited."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.005)
        raise BenchError(f"a background process did not end in {PATIENCE_SECONDS} s")


def install_packages(*packages: str) -> None:
    subprocess.run([PROJECT / "scripts/install-packages", *packages], check=True)


def install_tools(packages_by_program: Mapping[str, str]) -> None:
    missing = [package for program, package in packages_by_program.items() if not shutil.which(program)]
    if missing:
        install_packages(*missing)
