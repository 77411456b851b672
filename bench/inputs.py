"""The trees and archives that workloads run on, each prepared once in the cache folder."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from host import BenchError, install_packages, install_tools, run

LINUX_PACKAGE = "linux-source-6.1"
LINUX_ARCHIVE = Path(f"/usr/src/{LINUX_PACKAGE}.tar.xz")


class Inputs:
    def __init__(self, cache: Path, quick: bool) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        # Git runs what a repository's config names, and the default cache is in a folder that anyone can write.
        if cache.stat().st_uid != os.geteuid():
            raise BenchError(f"{cache} belongs to another user; choose a folder with --cache")
        self.cache = cache
        self.quick = quick

    def large(self) -> Path:
        """The Linux source as a git repository, or in quick mode a stand-in."""
        return self.generated(300) if self.quick else self._cached("linux", unpack_linux)

    def generated(self, files: int) -> Path:
        return self._cached(f"generated-{files}", lambda tree: generate(tree, files))

    def archive(self) -> Path:
        """A tar file of the large tree's `drivers/net`."""
        tree = self.large()
        return self._cached(f"{tree.name}-net.tar", lambda path: run(["tar", "-cf", path, "drivers/net"], tree))

    def _cached(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.cache / name
        if not path.exists():
            print(f"preparing {path} ...", file=sys.stderr)
            partial = self.cache / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
        return path


def unpack_linux(tree: Path) -> None:
    if not LINUX_ARCHIVE.exists():
        install_packages(LINUX_PACKAGE)
    install_tools({"xz": "xz-utils"})
    tree.mkdir()
    run(["tar", "-xf", LINUX_ARCHIVE, "--strip-components=1", "--no-same-owner"], tree)
    commit_everything(tree)


def generate(tree: Path, files: int) -> None:
    """Write small C files, twenty to a directory, under the names that the workloads look for in Linux."""
    for number in range(files):
        folder = tree / f"drivers/net/{number // 2000}/{number // 20}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.c").write_text(f"int f{number};\nEXPORT_SYMBOL_GPL(f{number});\n" * (1 + number % 40))
    commit_everything(tree)


def commit_everything(tree: Path) -> None:
    install_tools({"git": "git"})
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    for arguments in (
        ["init", "--quiet", "--initial-branch=main"],
        ["config", "gc.auto", "0"],
        # The threshold sends blobs straight into one pack. Debian's Linux source ignores everything, hence --force.
        ["-c", "core.compression=1", "-c", "core.bigFileThreshold=1", "add", "--all", "--force"],
        [*identity, "commit", "--quiet", "--message=Input"],
        ["repack", "-d", "--quiet", "--window=0"],
    ):
        run(["git", *arguments], tree)
