"""The ways of showing a tree to a command. Those that mount do so in a private namespace."""

import os
import shlex
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from model import (
    ATTEMPT,
    BASELINES,
    BWRAP,
    COPY,
    FUSE_OVERLAYFS,
    FUSE_OVERLAYFS_2,
    OVERLAYFS,
    PLAIN,
    ROOT,
    ROOTLESS,
    STASH,
    WORKTREE,
    Job,
)


@dataclass(frozen=True)
class Setting:
    job: Job
    tree: Path
    # An empty folder on the tree's filesystem, for the contender's layer.
    layer: Path
    report: Path
    binary: Path


@dataclass(frozen=True)
class Contender:
    label: str
    # The words to put before a command, which is started in the tree.
    prefix: Callable[[Setting], list[str]]
    # The Debian package of each program that it needs.
    tools: Mapping[str, str] = field(default_factory=dict)
    # The name of the processes whose memory and processor time are its cost.
    server: str | None = None
    # It has an ending of its own to time, which may be a commit.
    commits: bool = False
    # The command writes to the real tree.
    in_place: bool = False
    as_nobody: bool = False


def overlay_run(setting: Setting) -> list[str]:
    job = setting.job
    flags = ["--keep"] if job.continued else [] if job.commit else ["--on-success=rollback"]
    flags += [f"--name={ATTEMPT}"] if job.continued or job.kept_rollbacks else []
    flags += [f"--report={setting.report}"] if job.report else []
    flags += ["--sandbox"] if job.sandbox else []
    flags += [f"--allow-host={job.allowed_host}"] if job.allowed_host else []
    flags += ["--warm"] if job.is_warm else []
    return [str(setting.binary), "--quiet", *flags, "--"]


def bubblewrap(setting: Setting) -> list[str]:
    if not setting.job.sandbox:
        return ["bwrap", "--dev-bind", "/", "/", "--unshare-pid"]
    tree = str(setting.tree)
    system = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    throwaway = [word for path in ("/tmp", "/var/tmp", "/run", "/home") for word in ("--tmpfs", path)]
    walls = ["--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent"]
    return ["bwrap", *system, *throwaway, "--bind", tree, tree, *walls]


def kernel_overlayfs(setting: Setting) -> list[str]:
    rootless = "" if os.geteuid() == 0 else ",userxattr"
    return mounted(setting, f'mount -t overlay -o "$layers,volatile{rootless}" overlay "$view"')


def fuse_overlayfs(setting: Setting) -> list[str]:
    return mounted(setting, 'fuse-overlayfs -o "$layers" "$view"')


def fuse_overlayfs_2(setting: Setting) -> list[str]:
    return mounted(setting, f'{shlex.quote(str(setting.binary))} -o "$layers" "$view"')


def mounted(setting: Setting, mount: str) -> list[str]:
    """Run in `$view` after `mount`. A PID namespace ends the mount's daemon along with the command."""
    upper, work, view = (tempfile.mkdtemp(dir=setting.layer) for _ in range(3))
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--mount", "--pid", "--kill-child", "--mount-proc"]
    script = f'layers=$1 view=$2; shift 2; {mount}; cd "$view"; exec "$@"'
    return [*unshare, "sh", "-ec", script, "sh", f"lowerdir={setting.tree},upperdir={upper},workdir={work}", view]


def by_hand(script: str) -> Callable[[Setting], list[str]]:
    """`script` runs the command as `"$@"`, and may make the folder `$copy`."""
    return lambda setting: ["sh", "-ec", f"copy=$1; shift; {script}", "sh", f"{setting.layer}/copy"]


IN_COPY = '(cd "$copy"; "$@")'

CONTENDERS = {
    PLAIN: Contender("plain", lambda _: [], in_place=True),
    ROOT: Contender("overlay-run", overlay_run, server="overlay-run", commits=True),
    ROOTLESS: Contender("overlay-run, rootless", overlay_run, server="overlay-run", commits=True, as_nobody=True),
    FUSE_OVERLAYFS: Contender("fuse-overlayfs", fuse_overlayfs, {"fuse-overlayfs": "fuse-overlayfs"}, "fuse-overlayfs"),
    FUSE_OVERLAYFS_2: Contender("fuse-overlayfs 2.0", fuse_overlayfs_2, {"fusermount3": "fuse3"}, "fuse-overlayfs"),
    OVERLAYFS: Contender("kernel overlayfs", kernel_overlayfs),
    BWRAP: Contender("bubblewrap", bubblewrap, {"bwrap": "bubblewrap"}, in_place=True),
    COPY: Contender("cp -a", by_hand(f'cp -a . "$copy"; {IN_COPY}; rm -rf "$copy"')),
    WORKTREE: Contender(
        "git worktree", by_hand(f'git worktree add -q --detach "$copy"; {IN_COPY}; git worktree remove --force "$copy"')
    ),
    # The trees are clean, so there is no stash to pop. Debian's Linux source ignores every new file, hence -x.
    STASH: Contender("git stash", by_hand('git stash -qu; "$@"; git checkout -q .; git clean -qfdx'), in_place=True),
}
CONTENDERS |= {
    baseline: replace(CONTENDERS[ours], label=CONTENDERS[ours].label.replace("overlay-run", "baseline"))
    for ours, baseline in BASELINES.items()
}
