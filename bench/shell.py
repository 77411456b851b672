"""A shell that stays open under a contender, so that its commands and the server are watched from outside."""

import hashlib
import os
import select
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from host import PATIENCE_SECONDS, BenchError

MARK = b"\n--- ended with "
POLL_SECONDS = 0.005


class Shell:
    def __init__(self, process: subprocess.Popen[bytes], name: str, errors: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.process, self.stdin, self.stdout = process, process.stdin, process.stdout
        self.name, self.errors = name, errors
        self.peak_mib: float | None = None
        # How long the last command took to print its first byte.
        self.first_output_ms = 0.0

    def time(self, command: str) -> tuple[float, str]:
        """Run `command`, which must succeed. Return its milliseconds and a digest of what it printed."""
        output = bytearray()
        started = time.perf_counter()
        with suppress(BrokenPipeError):
            self.stdin.write(f"(set -e; {command}\n) </dev/null; echo '{MARK.decode()}'$?.\n".encode())
        while not (output.endswith(b".\n") and MARK in output[-len(MARK) - 5 :]):
            if not select.select([self.stdout], [], [], PATIENCE_SECONDS)[0]:
                raise self.error(f"`{command}` hangs")
            if not (chunk := self.stdout.read(1 << 16)):
                raise self.error(f"it ended before `{command}` did")
            if not output:
                self.first_output_ms = (time.perf_counter() - started) * 1000
            output += chunk
        elapsed = time.perf_counter() - started
        printed, _, status = output.rpartition(MARK)
        if status != b"0.\n":
            raise self.error(f"`{command}` ended with {status.decode().strip()}")
        # Parallel searches and directory listings have no fixed order.
        lines = sorted(printed.splitlines())
        digest = hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]
        return elapsed * 1000, f"{len(lines)} lines, {digest}"

    def processes(self, name: str | None) -> list[int]:
        """Those so named among the process that we started and its descendants, eldest first."""
        found, queue = [], [self.process.pid]
        for pid in queue:
            with suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{pid}/comm").read_text().strip() == name:
                    found.append(pid)
                for task in Path(f"/proc/{pid}/task").iterdir():
                    with suppress(FileNotFoundError, ProcessLookupError):
                        queue.extend(map(int, (task / "children").read_text().split()))
        if name and not found:
            raise self.error(f"no process is called {name}")
        return found

    def end(self, server: int | None) -> float:
        """Let the shell end. Return the milliseconds until the contender exits, following `server`'s peak memory."""
        exited = os.pidfd_open(self.process.pid)
        try:
            self.note_peak(server)
            started = time.perf_counter()
            self.stdin.close()
            while not select.select([exited], [], [], POLL_SECONDS)[0]:
                self.note_peak(server)
                if time.perf_counter() - started > PATIENCE_SECONDS:
                    raise self.error("it does not end")
            elapsed = time.perf_counter() - started
        finally:
            os.close(exited)
        if self.process.wait() != 0:
            raise self.error(f"it ended with {self.process.returncode}")
        return elapsed * 1000

    def note_peak(self, server: int | None) -> None:
        # The figure from `wait4` would include the steps.
        if server:
            with suppress(FileNotFoundError, ProcessLookupError):
                for line in Path(f"/proc/{server}/status").read_text().splitlines():
                    if line.startswith("VmHWM:"):
                        self.peak_mib = max(self.peak_mib or 0, int(line.split()[1]) / 1024)

    def error(self, what: str) -> BenchError:
        self.errors.seek(0)
        return BenchError(f"under {self.name}: {what}\n{self.errors.read().decode(errors='replace')[-2000:]}")


@contextmanager
def shell(prefix: list[str], cwd: Path, env: Mapping[str, str], lock: int) -> Iterator[Shell]:
    """A shell that is ready for commands. If it has not ended afterwards, its process group is killed.

    It inherits `lock`, so that if we are killed, the next run waits for its last write before mending the tree.
    """
    pipe, argv = subprocess.PIPE, [*prefix, "sh"]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            argv,
            bufsize=0,
            cwd=cwd,
            env=env,
            stdin=pipe,
            stdout=pipe,
            stderr=errors,
            start_new_session=True,
            pass_fds=[lock],
        ) as process,
    ):
        try:
            opened = Shell(process, shlex.join(argv), errors)
            opened.time(":")
            yield opened
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def cpu_ms(pids: list[int]) -> float:
    """The processor time of all their threads. The clock's number is what `clock_getcpuclockid` would give."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids) * 1000
