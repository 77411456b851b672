"""Interrupts a 2,000-file commit.

The next command must leave the tree wholly old with the attempt still committable, or wholly new and undoable.
"""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from crashes.disk import Disk
from crashes.host import PATIENCE, Broken, run
from crashes.snapshot import Snapshot, require_same, snapshot, without_times

ATTEMPT = "under-test"
EDITED = [f"edit{folder:02}/{file:02}" for folder in range(12) for file in range(100)]
OTHER_FOLDERS = ["emptied", "removed", "moved", "renamed", "grown", "untouched"]
# 1,200 edits, 200 deletions, 300 renames and 300 additions.
BUILDER = """
    sed -i s/old/new/ edit0[0-5]/*
    for file in edit0[6-9]/* edit1*/*; do echo more >>"$file"; done
    rm -r emptied/* removed
    mv moved arrived
    mkdir made
    for n in $(seq -w 0 99); do
        mv "renamed/$n" "renamed/to-$n"
        mv "grown/$n" "made/from-$n"
        for file in "grown/a$n" "grown/b$n" "made/$n"; do echo "$file" >"$file"; done
    done
"""


def dated_as(found: Snapshot, wanted: Snapshot, replaced: Snapshot) -> Snapshot:
    """`found`, with `wanted`'s times for the files that replaced other bytes, since those get the time of landing."""
    renewed = {path for path in found.keys() & wanted.keys() if path not in replaced or replaced[path] != wanted[path]}
    return found | {path: (*found[path][:2], wanted[path][2]) for path in renewed}


def fill(tree: Path) -> None:
    for name in EDITED + [f"{folder}/{file:02}" for folder in OTHER_FOLDERS for file in range(100)]:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(f"old {name}\n")


class Rig:
    """A tree and a kept attempt, on one disk or on one each, from which every round starts afresh."""

    def __init__(self, binary: Path, top: Path, disks: int) -> None:
        top.mkdir()
        self.binary = binary
        self.disks = [Disk(top / f"disk{number}") for number in range(disks)]
        self.tree = self.disks[0].place / "tree"
        state = self.disks[-1].place / "state"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(top), "OVERLAY_RUN_STATE_DIR": str(state)}
        with self.mounted():
            fill(self.tree)
            self.old = snapshot(self.tree)
            self.overlay_run("--keep", "--name", ATTEMPT, "--", "sh", "-ec", BUILDER)
        for disk in self.disks:
            disk.save()
        with self.mounted():
            began = time.monotonic()
            self.overlay_run("commit", ATTEMPT)
            self.seconds = time.monotonic() - began
            self.new = snapshot(self.tree)
        fill(top / "plain")
        run("sh", "-ec", BUILDER, cwd=top / "plain")
        require_same(without_times(self.new), without_times(snapshot(top / "plain")), "with no crash")

    @contextmanager
    def mounted(self) -> Iterator[None]:
        with ExitStack() as stack:
            for disk in self.disks:
                stack.enter_context(disk.mounted())
            yield

    def overlay_run(self, *arguments: str) -> str:
        return run(self.binary, *arguments, cwd=self.tree, env=self.env)

    def round(self, cuts_power: bool, share: float, by_clock: bool, flushes: bool) -> list[str]:
        """Interrupts one commit, and returns the words that it is counted under."""
        for disk in self.disks:
            disk.restore()
        with self.mounted():
            status = self.interrupt(cuts_power, share, by_clock, flushes)
        with self.mounted():
            crashed = {path: node for path, node in snapshot(self.tree).items() if not path.startswith(".overlay-run")}
            ending = self.judge()
        if status == 0 and ending != "new":
            raise Broken("a commit that had reported success was reversed")
        is_mixed = crashed != self.old and dated_as(crashed, self.new, self.old) != self.new
        return [ending] + ["running"] * (status != 0) + ["mixed"] * is_mixed

    def interrupt(self, cuts_power: bool, share: float, by_clock: bool, flushes: bool) -> int:
        command: list[str | Path] = [self.binary, "--quiet", "commit", ATTEMPT]
        watched = self.tree / EDITED[min(int(share * len(EDITED)), len(EDITED) - 1)]
        inode = watched.stat().st_ino
        with subprocess.Popen(command, cwd=self.tree, env=self.env, stdin=subprocess.DEVNULL) as commit:
            try:
                if by_clock:
                    with suppress(subprocess.TimeoutExpired):
                        commit.wait(share * self.seconds if share < 1 else PATIENCE)
                else:
                    deadline = time.monotonic() + PATIENCE
                    while commit.poll() is None and watched.stat().st_ino == inode and time.monotonic() < deadline:
                        time.sleep(0.0002)
                if cuts_power:
                    # A real cut leaves no time to react to the first disk's errors on the second.
                    commit.send_signal(signal.SIGSTOP)
                    for disk in self.disks if flushes else []:
                        disk.flush_journal()
                    for disk in self.disks:
                        disk.cut_power()
            finally:
                commit.kill()
        if commit.returncode not in (0, -signal.SIGKILL):
            raise Broken(f"the commit exited {commit.returncode} before it was interrupted")
        return commit.returncode

    def judge(self) -> str:
        is_kept = ATTEMPT in self.overlay_run("list", "--json")
        if is_kept:
            require_same(snapshot(self.tree), self.old, "the attempt is kept, but the tree is not the old one")
            self.overlay_run("commit", ATTEMPT)
            require_same(dated_as(snapshot(self.tree), self.new, self.old), self.new, "after committing again")
        else:
            landed = dated_as(snapshot(self.tree), self.new, self.old)
            require_same(landed, self.new, "the attempt is gone, but the tree is not the new one")
            self.overlay_run("undo")
            require_same(dated_as(snapshot(self.tree), self.old, self.new), self.old, "after undo")
        return "old" if is_kept else "new"


def series(rigs: list[Rig], name: str, rounds: int, cuts_power: bool) -> None:
    """Half of the rounds are spread over the commit's time, and half over its swaps, which are a small part of it."""
    counts: Counter[str] = Counter()
    for number in range(rounds):
        # The last round is by the clock, at a share of 1: it waits for the commit to report success.
        by_clock, share = (rounds - number) % 2 == 1, (number + 1) / rounds
        rig = rigs[number // 2 % len(rigs)]
        try:
            counts.update(rig.round(cuts_power, share, by_clock, flushes=number % 3 != 2))
        except Broken as error:
            where = f"{share:.0%} of the {'time' if by_clock else 'swaps'}, on {len(rig.disks)} disk(s)"
            raise Broken(f"{name}, round {number + 1}, at {where}: {error}") from None
    print(
        f"{rounds} {name}: {counts['running']} struck a running commit, {counts['mixed']} left the tree half changed; "
        f"after recovery {counts['old']} were wholly old and {counts['new']} wholly new",
        flush=True,
    )
    if not (counts["mixed"] and counts["old"] and counts["new"]):
        raise Broken(f"these {name} prove too little: none of the last three counts may be 0")


def check(binary: Path, top: Path, kills: int, cuts: int) -> None:
    rigs = [Rig(binary, top / "together", disks=1), Rig(binary, top / "apart", disks=2)]
    series(rigs, "kills of a commit", kills, cuts_power=False)
    series(rigs, "power cuts in a commit", cuts, cuts_power=True)
