"""The binaries that are built to be timed: this checkout's, one from git history, and the newest fuse-overlayfs."""

import os
import shutil
import subprocess
from pathlib import Path

from host import PROJECT, BenchError, run

TARGET = PROJECT / os.environ.get("CARGO_TARGET_DIR", "target")
FUSE_OVERLAYFS_VERSION = "2.0.0"


def build_checkout() -> Path:
    return build(PROJECT, TARGET)


def build_revision(revision: str) -> Path:
    try:
        commit = run(["git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"], PROJECT).strip()
    except BenchError:
        raise BenchError(f"--baseline: {revision} is neither a file nor a commit of this repository") from None
    source = TARGET / "baseline" / commit
    if not source.exists():
        partial = source.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        run(["bash", "-o", "pipefail", "-c", 'git archive "$0" | tar -x -C "$1"', commit, partial], PROJECT)
        partial.rename(source)
    return build(source, source / "target")


def build(source: Path, target: Path) -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked", "--target-dir", target], cwd=source, check=True)
    return target / "release/overlay-run"


def build_fuse_overlayfs(cache: Path) -> Path:
    root = cache / f"fuse-overlayfs-{FUSE_OVERLAYFS_VERSION}"
    binary = root / "bin/fuse-overlayfs"
    if not binary.exists():
        crate = f"fuse-overlayfs@{FUSE_OVERLAYFS_VERSION}"
        subprocess.run(["cargo", "install", "--locked", crate, "--root", root], check=True)
    return binary


def install(binary: Path, folder: Path) -> Path:
    """A copy, which an ordinary user can reach and a rebuild does not change. Its processes are found by its name."""
    folder.mkdir(exist_ok=True)
    copy = Path(shutil.copy(binary, folder / "overlay-run"))
    copy.chmod(0o755)
    return copy
