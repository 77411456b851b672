"""Interrupts a run at a random moment of its step.

The tree must be untouched, and the attempt must be a state that the builder really gave it. After a kill, it must hold
all that was closed a second before. After a power cut it may hold less, or be reported as damaged, but a run that had
been kept before must be whole.
"""

import json
import multiprocessing
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from crashes import builder
from crashes.disk import Disk
from crashes.host import PATIENCE, Broken, isolate, run
from crashes.snapshot import require_same, snapshot

ATTEMPT, RESTORED = "under-test", "restored"
# What was closed so many seconds before a kill must outlive it.
PROMISE = 1.0
LATEST_MOMENT = 2.0
# A round mostly sleeps, so several run at once.
WORKERS = 3
ERROR = 125


@dataclass(frozen=True)
class Plan:
    seed: str
    cuts_power: bool
    keeps: bool
    # An earlier run, which was kept, made the first so many operations. If 0, the attempt is new.
    earlier: int
    # The builder is idle after so many in all.
    operations: int
    # Seconds from the builder's start to the interruption.
    moment: float


@dataclass(frozen=True)
class Finding:
    # The words that the round is counted under.
    words: list[str]
    # How many seconds before the interruption the oldest lost operation ended.
    lag: float = 0


def contents(top: Path) -> builder.Tree:
    return {path: None if stat.S_ISDIR(mode) else data for path, (mode, data, _) in snapshot(top).items()}


class Round:
    """One interruption, on a disk of its own."""

    def __init__(self, binary: Path, top: Path, plan: Plan) -> None:
        self.binary, self.top, self.plan, self.choose = binary, top, plan, random.Random(plan.seed)
        self.disk = Disk(top / "disk")
        self.tree, self.state, self.progress = self.disk.place / "tree", self.disk.place / "state", top / "progress"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(top), "OVERLAY_RUN_STATE_DIR": str(self.state)}
        self.operations = builder.series(plan.seed, plan.operations)

    def overlay_run(self, *arguments: str | Path) -> str:
        return run(self.binary, *arguments, cwd=self.tree, env=self.env)

    def builder_command(self, first: int, end: int) -> list[str]:
        return ["--", sys.executable, "-I", builder.__file__, self.plan.seed, str(first), str(end)]

    def play(self) -> Finding:
        with self.disk.mounted():
            self.tree.mkdir()
            for path, data in builder.first_tree().items():
                (self.tree / path).mkdir() if data is None else (self.tree / path).write_bytes(data)
            run("sync", "--file-system", self.tree)
            self.old = snapshot(self.tree)
            if self.plan.earlier:
                self.overlay_run("--keep", "--name", ATTEMPT, *self.builder_command(0, self.plan.earlier))
            moment = self.interrupt()
            if not self.plan.cuts_power:
                return self.judge(moment)
        with self.disk.mounted():
            return self.judge(moment)

    def interrupt(self) -> float:
        """Returns the time of the interruption."""
        plan = self.plan
        command = [str(self.binary), "--quiet", "--name", ATTEMPT, *["--keep"] * plan.keeps]
        command += [*self.builder_command(plan.earlier, plan.operations), str(self.progress)]
        self.progress.touch()
        with (
            (self.top / "errors").open("w") as errors,
            subprocess.Popen(command, cwd=self.tree, env=self.env, stdin=subprocess.DEVNULL, stderr=errors) as process,
        ):
            try:
                deadline = time.monotonic() + PATIENCE
                while process.poll() is None and not self.progress.stat().st_size:
                    if time.monotonic() > deadline:
                        raise Broken("the builder does not start")
                    time.sleep(0.002)
                share = self.choose.random()
                time.sleep(plan.moment * share)
                if plan.cuts_power and self.choose.random() < 0.5:
                    run("sync", "--file-system", self.tree)
                time.sleep(plan.moment * (1 - share))
                moment = time.monotonic()
                if plan.cuts_power:
                    # A real cut leaves no time to react to the disk's errors.
                    process.send_signal(signal.SIGSTOP)
                    self.write_back_some()
                    self.disk.cut_power()
            finally:
                process.kill()
        if process.returncode != -signal.SIGKILL:
            raise Broken(f"the run exited {process.returncode} by itself: {(self.top / 'errors').read_text()}")
        return moment

    def write_back_some(self) -> None:
        """The kernel writes files back in any order, so the log can reach the disk before the bytes that it names."""
        share, of_logs = self.choose.choice([0, 0.5, 0.9, 1]), self.choose.choice([0, 1, 1])
        for folder, _, names in os.walk(self.state):
            for name in names:
                if not name.endswith(".socket") and self.choose.random() < (of_logs if name == "log" else share):
                    with suppress(FileNotFoundError), Path(folder, name).open("rb") as file:
                        os.fsync(file)
        if self.choose.random() < 0.5:
            self.disk.flush_journal()

    def judge(self, moment: float) -> Finding:
        plan = self.plan
        require_same(snapshot(self.tree), self.old, "the run changed the tree")
        name = self.find()
        require_same(snapshot(self.tree), self.old, "finding the dead run changed the tree")
        if name == RESTORED and plan.earlier:
            self.require_earlier_run()
        ends = [float(line) for line in self.progress.read_text().splitlines()[1:]]
        begun = self.operations[: plan.earlier + len(ends) + 1]
        if name and (refusal := self.commit(name)):
            # Nothing of a new attempt was synced, so even the start of its log may be gone.
            if "/log is damaged" in refusal and not plan.earlier:
                return Finding(["unreadable"])
            self.salvage(name, begun)
            return Finding(["damaged"])
        found = contents(self.tree)
        matches = [done for done, state in builder.states(begun) if state == found]
        if not matches:
            raise Broken(f"the attempt is no state that it had; {nearest(found, begun)}")
        held = matches[-1] - plan.earlier
        if held < 0:
            raise Broken(f"only {matches[-1]} operations are left of a run that was kept")
        lag = max(moment - ends[held], 0) if held < len(ends) else 0
        if lag > PROMISE and not plan.cuts_power:
            raise Broken(f"operation {held + 1} of {len(ends)} is lost, though it ended {lag:.2f} s before the kill")
        is_due = bool(ends) and moment - ends[0] > PROMISE
        return Finding(["worked" if held else "empty"] + ["due"] * is_due, lag)

    def find(self) -> str | None:
        """The name under which the dead run's work is kept, after restoring it if it went to the trash."""
        plan = self.plan
        kept = [entry["name"] for entry in json.loads(self.overlay_run("list", "--json"))]
        ended = json.loads(self.overlay_run("log", "--all", "--json"))
        discarded = [entry for entry in ended if entry["state"] == "discarded"]
        is_misplaced = discarded if plan.keeps else kept and not plan.earlier
        # A power cut may take the part of the log that says what was to become of the run.
        if (plan.earlier and not kept) or (is_misplaced and not plan.cuts_power):
            raise Broken(f"kept: {kept}; in the trash: {discarded}")
        if any(entry["changes"] for entry in discarded):
            self.overlay_run("restore", ATTEMPT, "--as", RESTORED)
            return RESTORED
        return ATTEMPT if kept else None

    def commit(self, name: str) -> str | None:
        """Returns the refusal if the attempt is reported as damaged, which only a power cut excuses."""
        command = [str(self.binary), "commit", name]
        done = subprocess.run(command, cwd=self.tree, env=self.env, capture_output=True, text=True, timeout=PATIENCE)
        if done.returncode == 0:
            return None
        if not (self.plan.cuts_power and done.returncode == ERROR and "damaged" in done.stderr):
            raise Broken(f"the commit exited {done.returncode}: {done.stderr}")
        require_same(snapshot(self.tree), self.old, "a refused commit changed the tree")
        return done.stderr

    def salvage(self, name: str, begun: list[builder.Operation]) -> None:
        """Of a damaged attempt, an earlier run must be whole, and the rest must land with bytes that it really had."""
        if name == ATTEMPT and self.plan.earlier:
            self.overlay_run("rollback", "--to", "1", ATTEMPT)
            self.require_earlier_run()
            self.overlay_run("restore", ATTEMPT, "--as", name := RESTORED)
        self.overlay_run("commit", "--skip-damaged", name)
        # A damaged file whose folder was renamed moves with that, and keeps its old bytes.
        old = {(Path(path).name, node) for path, node in builder.first_tree().items()}
        unknown = {path: node for path, node in contents(self.tree).items() if (Path(path).name, node) not in old}
        for _, state in builder.states(begun):
            unknown = {path: node for path, node in unknown.items() if state.get(path, False) != node}
        if unknown:
            raise Broken(f"--skip-damaged landed what these never held: {sorted(unknown)[:5]}")

    def require_earlier_run(self) -> None:
        self.overlay_run("--name", ATTEMPT, "--dry-run", "--", "cp", "-r", ".", self.top / "earlier")
        found, operations = contents(self.top / "earlier"), self.operations[: self.plan.earlier]
        *_, (_, expected) = builder.states(operations)
        if found != expected:
            raise Broken(f"the kept attempt is not as its first run left it; {nearest(found, operations)}")


def nearest(found: builder.Tree, operations: list[builder.Operation]) -> str:
    def differing(state: builder.Tree) -> list[str]:
        return sorted(path for path in found | state if found.get(path, False) != state.get(path, False))

    done, paths = min(((done, differing(state)) for done, state in builder.states(operations)), key=lambda e: len(e[1]))
    return f"the nearest is after {done} of {len(operations)} operations, where these differ: {paths[:5]}"


def play(binary: Path, top: Path, plan: Plan) -> Finding:
    folder = top / plan.seed
    folder.mkdir()
    try:
        return Round(binary, folder, plan).play()
    except Broken as error:
        raise Broken(f"{plan}: {error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def plans(seed: str, rounds: int, cuts_power: bool) -> list[Plan]:
    """Each round has its own slice of the time, so that a few rounds still cover all of it."""
    choose, made = random.Random(seed), []
    for number in range(rounds):
        keeps, earlier = number % 2 == 0, choose.randint(1, 60) if number % 4 >= 2 else 0
        moment = LATEST_MOMENT * (number + choose.random()) / rounds
        # Most builders are still at work when they are hit. The others show that an idle attempt is flushed too.
        operations = earlier + (500 if choose.random() < 0.7 else choose.randint(1, 150))
        made.append(Plan(f"{seed}-{number}", cuts_power, keeps, earlier, operations, moment))
    return made


def check(binary: Path, top: Path, seed: int, kills: int, cuts: int) -> None:
    # A run's mount namespace holds on to every disk that it sees, so each worker mounts in a namespace of its own.
    pool = ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"), isolate)
    try:
        playing = pool.map(
            partial(play, binary, top), plans(f"kill-{seed}", kills, False) + plans(f"cut-{seed}", cuts, True)
        )
        findings = list(playing)
    finally:
        pool.shutdown(cancel_futures=True)
    killed, cut = (
        Counter(word for each in part for word in each.words) for part in (findings[:kills], findings[kills:])
    )
    print(
        f"{kills} kills of a step: {killed['worked']} left some of its work, and {killed['due']} came over a second "
        f"after its first write; the oldest operation lost was {max(each.lag for each in findings[:kills]):.2f} s old\n"
        f"{cuts} power cuts in a step: {cut['worked']} left some of its work, {cut['empty']} left none, "
        f"{cut['damaged']} were refused for damaged files, and {cut['unreadable']} for a damaged log"
    )
    if not killed["due"]:
        raise Broken("these kills prove too little: some must come over a second after the first write")
    if cuts >= 50 and not (cut["worked"] and cut["damaged"]):
        raise Broken("these power cuts prove too little: some must leave work, and some must damage a file")
