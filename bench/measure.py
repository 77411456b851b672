"""Taking one sample: one job, under one contender, in a fresh mount, with the tree restored afterwards."""

import json
import os
import shlex
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from contenders import Contender, Setting
from host import AS_NOBODY, ENVIRONMENT, NOBODY, PROJECT, BenchError, is_open, run, wait_for_orphans
from inputs import Inputs
from model import ATTEMPT, Job, Sample
from restore import borrowed, fingerprint
from shell import Shell, cpu_ms, shell

# Runs in a private mount namespace. Gives /dev/fuse the mode that it has on desktops, and shows a toolchain that may
# be in root's home.
STAGE = """
    stage=$1 toolchain=$2; shift 2
    mount -t tmpfs -o mode=755 tmpfs "$stage"
    mknod -m 666 "$stage/fuse" c 10 229; mount --bind "$stage/fuse" /dev/fuse
    if [ "$toolchain" ]; then mkdir "$stage/toolchain"; mount --bind "$toolchain" "$stage/toolchain"; fi
    exec "$@"
"""


@dataclass(frozen=True)
class User:
    """How to start a command as the user that a contender runs as."""

    prefix: list[str]
    env: dict[str, str]


def measure(job: Job, contender: Contender, binary: Path, inputs: Inputs) -> Sample:
    tree = inputs.for_nobody(job.tree) if contender.as_nobody else job.tree
    with tempfile.TemporaryDirectory(prefix="layer-", dir=inputs.cache) as folder, borrowed(tree, job):
        scratch = Path(folder)
        setting = Setting(job, tree, scratch / "layer", scratch / "report.json", binary)
        user = settle_user(setting, scratch, contender.as_nobody)
        if not inputs.quick:
            # Or a commit's sync would also wait for what the previous sample wrote.
            run(["sync", "--file-system", tree], tree)
        before = fingerprint(tree, job)
        method = run_by_run if job.continued else from_outside if job.whole_runs else from_inside
        method = call_by_call if job.calls else on_warm_mount if job.is_warm else method
        sample = method(setting, contender, user, inputs.lock)
        if job.kept_rollbacks and contender.commits:
            sample.kept_rollback_ms = kept_rollback(setting, user, inputs.lock)
        wait_for_orphans()
        if not (contender.in_place or commits(job, contender)) and fingerprint(tree, job) != before:
            raise BenchError(f"{contender.label} wrote to the real tree")
        if contender.commits and job.report:
            sample.requests = json.loads(setting.report.read_text())["requests"]
        return sample


def commits(job: Job, contender: Contender) -> bool:
    return job.commit and contender.commits


def settle_user(setting: Setting, scratch: Path, as_nobody: bool) -> User:
    home, stage, toolchain = scratch / "home", scratch / "stage", setting.job.toolchain
    for folder in (home, stage, setting.layer):
        folder.mkdir()
    prefix, path = [], [Path(folder) for folder in ENVIRONMENT["PATH"].split(os.pathsep)]
    if as_nobody:
        for folder in (scratch, home, setting.layer):
            os.chown(folder, NOBODY, NOBODY)
        closed = "" if toolchain is None or is_open(toolchain) else str(toolchain)
        toolchain = stage / "toolchain" if closed else toolchain
        prefix = ["unshare", "--mount", "sh", "-ec", STAGE, "sh", str(stage), closed, *AS_NOBODY]
        path = list(filter(is_open, path))
    if setting.job.allowed_host:
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        prefix = ["unshare", *user, "--net", sys.executable, str(PROJECT / "bench/download_server.py"), *prefix]
    path = [toolchain / "bin", *path] if toolchain else path
    own = {"HOME": str(home), "PATH": os.pathsep.join(map(str, path)), "OVERLAY_RUN_STATE_DIR": str(setting.layer)}
    return User(prefix, ENVIRONMENT | own)


def from_inside(setting: Setting, contender: Contender, user: User, lock: int) -> Sample:
    job, sample, stored = setting.job, Sample(), []
    with shell([*user.prefix, *contender.prefix(setting)], setting.tree, user.env, lock) as inside:
        servers = inside.processes(contender.server)
        for step in job.steps:
            cpu_before = cpu_ms(servers)
            elapsed, output = inside.time(step)
            sample.cpu_ms = cpu_ms(servers) - cpu_before if servers else None
            sample.step_ms.append(elapsed)
            sample.outputs.append(output)
        if job.weigh_storage:
            stored.append(disk_mib(setting.layer))
        if not commits(job, contender):
            sample.outputs.append(inside.time(job.check)[1])
        ending = inside.end(servers[0] if servers else None)
    sample.memory_mib = inside.peak_mib
    sample.ending_ms = ending if contender.commits else None
    if stored and not contender.in_place:
        wait_for_orphans()
        sample.stored_mib = max(*stored, disk_mib(setting.layer))
    if commits(job, contender):
        with shell(user.prefix, setting.tree, user.env, lock) as outside:
            sample.outputs.append(outside.time(job.check)[1])
            outside.end(None)
    return sample


def from_outside(setting: Setting, contender: Contender, user: User, lock: int) -> Sample:
    job = setting.job
    [command] = job.steps
    with shell(user.prefix, setting.tree, user.env, lock) as outside:
        # Bare `true` would be the shell's own, and start no process.
        runs = [outside.time(f"exec {shlex.join(contender.prefix(setting))} {command}") for _ in range(job.whole_runs)]
        checked = outside.time(job.check)[1]
        outside.end(None)
    times, outputs = zip(*runs, strict=True)
    return Sample([statistics.median(times)], outputs=[*outputs, checked])


def on_warm_mount(setting: Setting, contender: Contender, user: User, lock: int) -> Sample:
    """After a failure, the warm server ends when the state directory is removed."""
    job, runs = setting.job, []
    [command] = job.steps
    with shell(user.prefix, setting.tree, user.env, lock) as outside:

        def whole_run(command: str, commit: bool = True) -> tuple[float, str]:
            prefix = contender.prefix(replace(setting, job=replace(job, commit=commit)))
            return outside.time(f"exec {shlex.join(prefix)} {command}")

        # After a read, the kernel asks once more for the file's attributes. So the second run is not yet at full speed.
        for _ in range(2):
            whole_run(command)
        for _ in range(job.whole_runs):
            if job.rolled_back_first and contender.commits:
                whole_run(job.rolled_back_first, commit=False)
            if job.committed_first:
                whole_run(job.committed_first)
            runs.append(whole_run(command))
        if contender.commits:
            outside.time(f"exec {shlex.quote(str(setting.binary))} --quiet stop --warm")
        outside.end(None)
    times, outputs = zip(*runs, strict=True)
    return Sample([statistics.median(times)], outputs=list(outputs))


def run_by_run(setting: Setting, contender: Contender, user: User, lock: int) -> Sample:
    job, sample = setting.job, Sample()
    with shell(user.prefix, setting.tree, user.env, lock) as outside:
        for step in job.steps:
            elapsed, output = outside.time(f"exec {shlex.join([*contender.prefix(setting), 'sh', '-ec', step])}")
            sample.step_ms.append(elapsed)
            sample.start_ms.append(outside.first_output_ms)
            sample.outputs.append(output)
        if contender.commits:
            sample.stored_mib = disk_mib(setting.layer)
            outside.time(verb(setting, "commit"))
        sample.outputs.append(outside.time(job.check)[1])
        outside.end(None)
    return sample


def call_by_call(setting: Setting, contender: Contender, user: User, lock: int) -> Sample:
    sample, is_live, ours = Sample(), contender.commits, [str(setting.binary), "--quiet"]
    prefix = [*ours, "exec", ATTEMPT, "--"] if is_live else contender.prefix(setting)
    with shell(user.prefix, setting.tree, user.env, lock) as outside:
        with live_attempt(setting, outside) if is_live else nullcontext():
            for call in setting.job.calls:
                if call.is_verb and not is_live:
                    continue
                before = disk_mib(setting.layer) if call.is_weighed else 0
                elapsed, output = outside.time(f"exec {shlex.join([*(ours if call.is_verb else prefix), *call.words])}")
                if not call.is_verb:
                    sample.outputs.append(output)
                if call.row and (is_live or not call.is_weighed):
                    figure = disk_mib(setting.layer) - before if call.is_weighed else elapsed
                    sample.figures.setdefault(call.row, []).append(figure)
        outside.end(None)
    return sample


@contextmanager
def live_attempt(setting: Setting, outside: Shell) -> Iterator[None]:
    """After a failure the shell may be stuck, so the server is stopped by a signal."""
    outside.time(verb(setting, "start") + " --sandbox" * setting.job.sandbox)
    env = ENVIRONMENT | {"OVERLAY_RUN_STATE_DIR": str(setting.layer)}
    owner = [] if setting.layer.stat().st_uid == os.geteuid() else AS_NOBODY
    [listed] = json.loads(run([*owner, setting.binary, "list", "--json"], setting.tree, env=env))
    try:
        yield
        outside.time(verb(setting, "stop"))
    except BaseException:
        with suppress(ProcessLookupError):
            os.kill(listed["server"], signal.SIGKILL)
        raise


def kept_rollback(setting: Setting, user: User, lock: int) -> float:
    times = []
    with shell(user.prefix, setting.tree, user.env, lock) as outside:
        for _ in range(setting.job.kept_rollbacks):
            outside.time(verb(setting, "restore"))
            times.append(outside.time(verb(setting, "rollback"))[0])
        outside.end(None)
    return statistics.median(times)


def verb(setting: Setting, name: str) -> str:
    return f"exec {shlex.join([str(setting.binary), '--quiet', name, ATTEMPT])}"


def disk_mib(folder: Path) -> float:
    """As `du` counts: whole blocks, directories too, and a file with several names once."""
    return sum({status.st_ino: status.st_blocks for status in map(Path.lstat, folder.rglob("*"))}.values()) / 2048
