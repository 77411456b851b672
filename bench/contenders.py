"""The ways of showing a tree to a command. Each mounts in a private namespace, and leaves the tree as it was."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

PLAIN = "plain"


@dataclass(frozen=True)
class Setting:
    tree: Path
    # An empty folder on the tree's filesystem, for the contender's layer.
    scratch: Path
    binary: Path


@dataclass(frozen=True)
class Contender:
    # The words to put before a command, which is started in the tree.
    prefix: Callable[[Setting], list[str]]
    # The Debian package of each program that it needs.
    tools: Mapping[str, str] = field(default_factory=dict)


def overlay_run(setting: Setting) -> list[str]:
    return ["env", f"OVERLAY_RUN_STATE_DIR={setting.scratch}/state", str(setting.binary), "--dry-run", "--quiet", "--"]


def kernel_overlayfs(setting: Setting) -> list[str]:
    rootless = "" if os.geteuid() == 0 else ",userxattr"
    return mounted(setting, f'mount -t overlay -o "$layers,volatile{rootless}" overlay "$view"')


def fuse_overlayfs(setting: Setting) -> list[str]:
    return mounted(setting, 'fuse-overlayfs -o "$layers" "$view"')


def mounted(setting: Setting, mount: str) -> list[str]:
    """Run in `$view` after `mount`. A PID namespace ends the mount's daemon along with the command."""
    folders = [setting.scratch / name for name in ("upper", "work", "view")]
    for folder in folders:
        folder.mkdir()
    upper, work, view = folders
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--mount", "--pid", "--kill-child", "--mount-proc"]
    script = f'layers=$1 view=$2; shift 2; {mount}; cd "$view"; exec "$@"'
    return [*unshare, "sh", "-ec", script, "sh", f"lowerdir={setting.tree},upperdir={upper},workdir={work}", str(view)]


CONTENDERS = {
    PLAIN: Contender(lambda _: []),
    "overlay-run": Contender(overlay_run),
    "fuse-overlayfs": Contender(fuse_overlayfs, {"fuse-overlayfs": "fuse-overlayfs"}),
    "overlayfs": Contender(kernel_overlayfs),
}
