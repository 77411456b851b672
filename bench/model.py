"""Plain data: a job to run, the sample that it gives, the rows read from that, and the targets read from rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

PLAIN = "plain"
ROOT, ROOTLESS = "overlay-run", "overlay-run-rootless"
FUSE_OVERLAYFS, FUSE_OVERLAYFS_2, OVERLAYFS = "fuse-overlayfs", "fuse-overlayfs-2", "overlayfs"
COPY, WORKTREE, STASH = "cp", "worktree", "stash"
BWRAP = "bwrap"
OURS = (ROOT, ROOTLESS)
# Another build of overlay-run, such as a release, for each of ours.
BASELINES = {ROOT: "baseline", ROOTLESS: "baseline-rootless"}
# The name of the attempt, in a job that uses it again.
ATTEMPT = "bench"


@dataclass
class Sample:
    """One job under one contender. What does not apply to the contender is None."""

    # For each step.
    step_ms: list[float] = field(default_factory=list)
    # For each step that is a run of its own: the time until it first prints.
    start_ms: list[float] = field(default_factory=list)
    # From the last step's end to overlay-run's exit: the report, and commit or rollback.
    ending_ms: float | None = None
    # `overlay-run rollback` of the same attempt, once it is kept.
    kept_rollback_ms: float | None = None
    # The server's processor time during the last step.
    cpu_ms: float | None = None
    # The server's peak resident memory.
    memory_mib: float | None = None
    # The disk space of the contender's own storage: the more of before and after the ending.
    stored_mib: float | None = None
    # In a live job: the figures of the calls, by their rows' titles.
    figures: dict[str, list[float]] = field(default_factory=dict)
    requests: dict[str, int] = field(default_factory=dict)
    # A digest of what each step and the check printed.
    outputs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Row:
    title: str
    read: Callable[[Sample], float | None] = lambda sample: sample.step_ms[0]
    unit: str = "ms"


@dataclass(frozen=True)
class Call:
    """One process in a live job: a command, which overlay-run runs with `exec`, or a verb, which the others skip."""

    words: Sequence[str]
    is_verb: bool = False
    # The title of the row that gets its figure.
    row: str | None = None
    # Its figure is the room that it adds to the state directory, and not its time.
    is_weighed: bool = False


@dataclass(frozen=True)
class Job:
    """Shell commands that run one after another in one fresh mount. What they print must match the plain run's."""

    tree: Path
    steps: Sequence[str]
    rows: Sequence[Row]
    # Runs last, untimed, to print what the steps wrote: in the real tree after a commit, else in the mount.
    check: str = "true"
    # overlay-run commits, where it would roll back.
    commit: bool = False
    # If not 0, time the only step from outside, with mounting and unmounting, and take the median of so many runs.
    whole_runs: int = 0
    # Those runs have `--warm`, and follow some that fill the mount's caches.
    is_warm: bool = False
    # The command of an untimed run before each of those. The plain directory skips the one that is rolled back.
    rolled_back_first: str = ""
    committed_first: str = ""
    # Each step is a run of its own, timed from outside. They continue one kept attempt, which is then committed.
    continued: bool = False
    # If not 0, restore the attempt after its rollback and time `overlay-run rollback`. Take the median of so many.
    kept_rollbacks: int = 0
    # These take the place of the steps. They are timed from outside, and share one live attempt.
    calls: Sequence[Call] = ()
    report: bool = True
    sandbox: bool = False
    # The steps run in a network namespace whose only server has this address. overlay-run's go through its proxy.
    allowed_host: str = ""
    weigh_storage: bool = False
    without_git: bool = False
    # A folder whose `bin` the steps need.
    toolchain: Path | None = None
    # Runs first, untimed, in the real tree.
    prepare: str = ""
    # To restore the tree: the paths to remove, the tracked files to check out, and a command for anything else,
    # which must work whether or not the steps ran.
    creates: Sequence[str] = ()
    edits: Sequence[str] = ()
    undo: str = ""


@dataclass(frozen=True)
class Target:
    """overlay-run's median in `row` is at most `limit`, or `limit` times another median of the same run."""

    row: str
    limit: float
    # Where that other median is. If only one is given, the row or the contender is the same.
    over_row: str | None = None
    over_contender: str | None = None
