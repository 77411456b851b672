"""The trees and archives that workloads run on, each prepared once in the cache folder."""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from host import NOBODY, PROJECT, BenchError, install_packages, install_tools, run, run_as_owner
from restore import restore_all

LINUX_PACKAGE = "linux-source-6.1"
LINUX_ARCHIVE = Path(f"/usr/src/{LINUX_PACKAGE}.tar.xz")
NODE_PROJECT = PROJECT / "bench/node"
NPM_FLAGS = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--logs-max=0"]


class Inputs:
    """The cache, locked for as long as this process, or a contender that it started, lives."""

    def __init__(self, cache: Path, quick: bool) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        # Git runs what a repository's config names, and the default cache is in a folder that anyone can write.
        if cache.stat().st_uid != os.geteuid():
            raise BenchError(f"{cache} belongs to another user; choose a folder with --cache")
        self.lock = os.open(cache / "lock", os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another run that uses {cache} ...", file=sys.stderr)
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        self.cache = cache
        self.quick = quick
        restore_all(cache)
        for scratch in cache.glob("layer-*"):
            shutil.rmtree(scratch)

    def scaled(self, size: int) -> int:
        """`size`, or far less in quick mode."""
        return max(1, min(size // 1000, 200)) if self.quick else size

    def large(self) -> Path:
        """The Linux source as a git repository, or in quick mode a stand-in."""
        return self._cached("little-linux", imitate_linux) if self.quick else self._cached("linux", unpack_linux)

    def generated(self, files: int) -> Path:
        files = self.scaled(files)
        return self._cached(f"generated-{files}", lambda tree: generate(tree, files))

    def archive(self) -> Path:
        """A tar file of the large tree's `drivers/net`."""
        tree = self.large()
        return self._cached(f"{tree.name}-net.tar", lambda path: run(["tar", "-cf", path, "drivers/net"], tree))

    def listing(self, names: list[str]) -> Path:
        """A file with a line for each of `names`."""
        text = "".join(f"{name}\n" for name in names)
        return self._cached(f"list-{digest(text)}", lambda path: path.write_text(text))

    def big_file(self, mebibytes: int) -> Path:
        """A tree of one file, `big`."""
        mebibytes = self.scaled(mebibytes)
        return self._cached(f"big-{mebibytes}", lambda tree: write_big_file(tree, mebibytes))

    def node_packages(self) -> Path:
        version = "little" if self.quick else digest((NODE_PROJECT / "package-lock.json").read_text())
        return self._cached(f"npm-{version}", lambda folder: fetch_node_packages(folder, self.quick))

    def node_project(self) -> Path:
        """A tree with a lock file and no `node_modules`."""
        packages = self.node_packages()
        return self._cached(f"{packages.name}-project", lambda tree: copy_node_project(tree, packages))

    def crate(self) -> Path:
        return self._cached("little-crate" if self.quick else "crate", lambda tree: make_crate(tree, self.quick))

    def for_nobody(self, tree: Path) -> Path:
        """The ordinary user's own copy of `tree`."""
        return self._cached(f"{tree.name}-nobody", lambda copy: copy_for_nobody(tree, copy))

    def _cached(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.cache / name
        if not path.exists():
            if not self.quick:
                print(f"preparing {path} ...", file=sys.stderr)
            partial = self.cache / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
        return path


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def unpack_linux(tree: Path) -> None:
    if not LINUX_ARCHIVE.exists():
        install_packages(LINUX_PACKAGE)
    install_tools({"xz": "xz-utils"})
    tree.mkdir()
    run(["tar", "-xf", LINUX_ARCHIVE, "--strip-components=1", "--no-same-owner"], tree)
    commit_everything(tree)


def generated_name(number: int) -> str:
    return f"drivers/net/{number // 2000}/{number // 20}/{number}.c"


def generated_text(number: int) -> str:
    return f"int f{number};\nEXPORT_SYMBOL_GPL(f{number});\n" * (1 + number % 40)


def generate(tree: Path, files: int) -> None:
    """Write small C files, twenty to a directory, under the names that the workloads look for in Linux."""
    for number in range(files):
        path = tree / generated_name(number)
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        path.write_text(generated_text(number))
    import_generated(tree, files)


def import_generated(tree: Path, files: int) -> None:
    """`git add` would write a million loose objects, or take quadratic time to fill one pack."""
    begin_repository(tree)
    stream = tree / ".git/stream"
    with stream.open("w") as file:
        file.write("commit refs/heads/main\ncommitter Bench <bench@example.invalid> 0 +0000\ndata 5\nInput\n")
        for number in range(files):
            text = generated_text(number)
            file.write(f"M 644 inline {generated_name(number)}\ndata {len(text)}\n{text}\n")
    run_as_owner("git -c core.compression=1 fast-import --quiet --depth=0 <.git/stream", tree)
    stream.unlink()
    run_as_owner("git read-tree HEAD; git update-index --refresh", tree)


def imitate_linux(tree: Path) -> None:
    (tree / "lib").mkdir(parents=True)
    (tree / "lib/one.c").write_text("int one = 1;\n")
    (tree / "Makefile").write_text(".PHONY: lib/\ntinyconfig:\n\techo tiny >.config\nlib/: lib/one.o\n")
    generate(tree, 100)
    commit_everything(tree)


def write_big_file(tree: Path, mebibytes: int) -> None:
    """Write real data, since a hole costs nothing to copy."""
    tree.mkdir()
    block = os.urandom(1 << 20)
    with (tree / "big").open("wb") as file:
        file.writelines(block for _ in range(mebibytes))


def fetch_node_packages(folder: Path, quick: bool) -> None:
    """Fill `folder` with a project, its `node_modules` and an npm cache. Quick mode has one local package."""
    folder.mkdir()
    npm = ["npm", *NPM_FLAGS, f"--cache={folder}/cache"]
    if quick:
        (folder / "package").mkdir()
        (folder / "package/package.json").write_text('{"name": "one", "version": "1.0.0"}')
        run(["tar", "-czf", "one.tgz", "package"], folder)
        (folder / "package.json").write_text('{"name": "input", "dependencies": {"one": "file:one.tgz"}}')
    else:
        shutil.copytree(NODE_PROJECT, folder, dirs_exist_ok=True)
    run([*npm, "install" if quick else "ci"], folder, env=os.environ)
    # npm's cache is keyed by address, and the timed runs do not see the user's settings.
    (folder / "registry").write_text(run(["npm", "config", "get", "registry"], folder, env=os.environ))


def copy_node_project(tree: Path, packages: Path) -> None:
    tree.mkdir()
    for path in [*packages.glob("package*.json"), *packages.glob("*.tgz")]:
        shutil.copy(path, tree)


def make_crate(tree: Path, quick: bool) -> None:
    """A small program with its dependencies vendored, in the versions that this project has locked."""
    (tree / "src").mkdir(parents=True)
    manifest = '[workspace]\n[package]\nname = "input"\nedition = "2021"\n[dependencies]\n'
    (tree / "Cargo.toml").write_text(manifest + ("" if quick else 'serde_json = "1"\n'))
    value = "[1, 2].len()" if quick else "serde_json::json!([1, 2])"
    (tree / "src/main.rs").write_text(f'fn main() {{ println!("{{}}", {value}); }}\n')
    if not quick:
        shutil.copy(PROJECT / "Cargo.lock", tree)
        config = run(["cargo", "vendor"], tree, env=os.environ)
        (tree / ".cargo").mkdir()
        (tree / ".cargo/config.toml").write_text(config)
    run(["cargo", "metadata", "--offline", "--format-version=1"], tree, env=os.environ)


def copy_for_nobody(tree: Path, copy: Path) -> None:
    run(["cp", "-a", tree, copy], tree)
    run(["chown", "-hR", f"{NOBODY}:{NOBODY}", copy], tree)
    # The index holds each file's inode and owner.
    run_as_owner("[ ! -d .git ] || git update-index --refresh", copy)


def begin_repository(tree: Path) -> None:
    run_as_owner("git init --quiet --initial-branch=main; git config gc.auto 0", tree)


def commit_everything(tree: Path) -> None:
    begin_repository(tree)
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    for arguments in (
        # The threshold sends blobs straight into one pack. Debian's Linux source ignores everything, hence --force.
        ["-c", "core.compression=1", "-c", "core.bigFileThreshold=1", "add", "--all", "--force"],
        [*identity, "commit", "--quiet", "--message=Input"],
        ["repack", "-d", "--quiet", "--window=0"],
    ):
        run(["git", *arguments], tree)
