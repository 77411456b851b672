"""Running programs on this machine, apart from the user's own settings, and installing those it lacks."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
PATIENCE_SECONDS = 1800

ENVIRONMENT = {
    "PATH": os.environ.get("PATH", os.defpath),
    "HOME": "/nonexistent",
    "LC_ALL": "C",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
}


class BenchError(Exception):
    """The benchmark cannot go on, or a contender gave a wrong result."""


def run(argv: Sequence[str | Path], cwd: Path) -> str:
    """Return the stdout of `argv`, which must succeed. If it hangs or we are interrupted, end its process group."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        argv, cwd=cwd, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        # An alarm, because `communicate` with a timeout polls, which would blur the time of a short command.
        signal.signal(signal.SIGALRM, lambda *_: os.killpg(process.pid, signal.SIGKILL))
        signal.alarm(PATIENCE_SECONDS)
        try:
            stdout, stderr = process.communicate()
        finally:
            signal.alarm(0)
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        command = shlex.join(map(str, argv))
        raise BenchError(f"{command} ended with {process.returncode}:\n{stderr.decode(errors='replace')[-2000:]}")
    return stdout.decode()


def install_packages(*packages: str) -> None:
    subprocess.run([PROJECT / "scripts/install-packages", *packages], check=True)


def install_tools(packages_by_program: Mapping[str, str]) -> None:
    missing = [package for program, package in packages_by_program.items() if not shutil.which(program)]
    if missing:
        install_packages(*missing)
