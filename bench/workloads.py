"""What is measured, and the targets. A new row of the table is a new entry here.

A title gives the real size, also in quick mode.
"""

import os
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from statistics import median

import download
import live
import warm
from host import PROJECT, BenchError, run
from inputs import NPM_FLAGS, Inputs, generated_name
from model import (
    BWRAP,
    COPY,
    FUSE_OVERLAYFS,
    FUSE_OVERLAYFS_2,
    OURS,
    OVERLAYFS,
    PLAIN,
    ROOT,
    STASH,
    WORKTREE,
    Job,
    Row,
    Sample,
    Target,
)

OVERLAYS = (*OURS, FUSE_OVERLAYFS, FUSE_OVERLAYFS_2, OVERLAYFS)
OUTPUT = "bench-output"
SMALL, HUGE = 10_000, 1_000_000


@dataclass(frozen=True)
class Workload:
    jobs: Callable[[Inputs], list[Job]]
    targets: Sequence[Target] = ()
    # Besides the plain directory.
    contenders: Sequence[str] = OVERLAYS
    rounds: int = 5
    # Start with an unmeasured run in the plain directory, to fill the page cache.
    warm_up: bool = True
    # False if it uses what an earlier build may lack.
    with_baseline: bool = True
    # The Debian package of each program that it needs.
    tools: Mapping[str, str] = field(default_factory=dict)


def quote(path: Path) -> str:
    return shlex.quote(str(path))


def with_ending(sample: Sample) -> float:
    return sample.step_ms[0] + (sample.ending_ms or 0)


def ending_row(title: str) -> Row:
    return Row(title, lambda sample: sample.ending_ms)


def memory_row(title: str) -> Row:
    return Row(title, lambda sample: sample.memory_mib, "MiB")


def against_peers(row: str, limit: float, of_fuse_overlayfs: float = 0.5) -> list[Target]:
    return [Target(row, limit, over_contender=PLAIN), Target(row, of_fuse_overlayfs, over_contender=FUSE_OVERLAYFS)]


# Everyday commands

STATUS, SEARCH, UNTAR = "`git status`", "`rg` over the tree", "untar `drivers/net`"
SED, SED_EDIT, SED_COMMIT = (f"`sed -i` on 2,000 files, {part}" for part in ("commit included", "edits", "commit"))
BIG_WRITE, SMALL_WRITES = "write 512 MiB", "100,000 writes of 512 bytes"
MAKE = "`make tinyconfig; make -j2 lib/`"


def first_and_again(tree: Path, title: str, command: str) -> list[Job]:
    rows = [Row(f"{title}, first"), Row(f"{title}, again", lambda sample: sample.step_ms[1])]
    return [Job(tree, [command, command], rows)]


def describe(folder: str) -> str:
    return f"find {folder} -printf '%p %y %m %l\\n' -type f -exec cksum {{}} +"


def status(inputs: Inputs) -> list[Job]:
    return first_and_again(inputs.large(), STATUS, "git status --porcelain --branch")


def search(inputs: Inputs) -> list[Job]:
    # Debian's Linux source has a .gitignore that hides every file.
    return first_and_again(inputs.large(), SEARCH, "rg --no-ignore --count EXPORT_SYMBOL_GPL .")


def untar(inputs: Inputs) -> list[Job]:
    command = f"mkdir {OUTPUT}; tar -xf {quote(inputs.archive())} --no-same-owner -C {OUTPUT}"
    check = f"{describe(OUTPUT)} -printf '%p %T@\\n'"
    return [Job(inputs.large(), [command], [Row(UNTAR)], check, creates=[OUTPUT])]


def sed(inputs: Inputs) -> list[Job]:
    tree = inputs.large()
    files = run(["git", "ls-files", "drivers/*.c"], tree).splitlines()[: inputs.scaled(2000)]
    each = f"xargs -a {quote(inputs.listing(files))}"
    rows = [Row(SED, with_ending), Row(SED_EDIT), ending_row(SED_COMMIT)]
    return [Job(tree, [f"{each} sed -i '1i // edited'"], rows, f"{each} cksum", commit=True, edits=files)]


def write(title: str, block: str, count: int) -> Callable[[Inputs], list[Job]]:
    def jobs(inputs: Inputs) -> list[Job]:
        command = f"dd if=/dev/zero of={OUTPUT} bs={block} count={inputs.scaled(count)} status=none"
        return [Job(inputs.large(), [command], [Row(title)], f"cksum {OUTPUT}", creates=[OUTPUT])]

    return jobs


def make(inputs: Inputs) -> list[Job]:
    command = "make tinyconfig >/dev/null; make -j2 lib/ >/dev/null"
    check = "cksum .config; find lib -name '*.o' -exec cksum {} +"
    return [Job(inputs.large(), [command], [Row(MAKE)], check, undo="git clean -qfdx")]


def npm(inputs: Inputs) -> list[Job]:
    packages = inputs.node_packages()
    registry = (packages / "registry").read_text().strip()
    # npm writes to its cache even when offline, so each run has a copy in its own home.
    copy = f'cp -r {quote(packages)}/cache "$HOME/.npm"'
    command = shlex.join(["npm", "ci", "--offline", f"--registry={registry}", *NPM_FLAGS])
    toolchain = Path(shutil.which("node") or "").resolve().parent.parent
    row = Row("`npm ci`, offline", lambda sample: sample.step_ms[1])
    job = Job(inputs.node_project(), [copy, f"{command} >/dev/null"], [row], describe("node_modules"))
    return [replace(job, toolchain=toolchain, creates=["node_modules"])]


def remove(inputs: Inputs) -> list[Job]:
    prepare = f"cp -a {quote(inputs.node_packages())}/node_modules ."
    job = Job(inputs.node_project(), ["rm -rf node_modules"], [Row("`rm -rf node_modules`")], "ls -A")
    return [replace(job, prepare=prepare, creates=["node_modules"])]


def cargo(inputs: Inputs) -> list[Job]:
    if not shutil.which("cargo"):
        raise BenchError("the cargo row needs Rust; install it, or choose other --rows")
    toolchain = Path(run(["rustc", "--print=sysroot"], PROJECT, env=os.environ).strip())
    job = Job(inputs.crate(), ["cargo build --frozen --jobs=2"], [Row("`cargo build`")], "target/debug/input")
    return [replace(job, toolchain=toolchain, creates=["target"])]


# Whole runs

START, SANDBOX = "`true`, whole run, Linux tree", "`true`, whole run, sandboxed"
START_IN_TEN = "`true`, whole run, ten files"


def place(files: int, without_git: bool) -> str:
    return f"{files:,} files {'without' if without_git else 'in'} git"


def repeats(inputs: Inputs) -> int:
    """A whole run takes milliseconds, so one sample of it is the median of several."""
    return 2 if inputs.quick else 11


def nothing(inputs: Inputs, tree: Path, title: str) -> Job:
    return Job(tree, ["true"], [Row(title)], commit=True, report=False, whole_runs=repeats(inputs))


def start(inputs: Inputs) -> list[Job]:
    return [nothing(inputs, inputs.large(), START), nothing(inputs, inputs.generated(10), START_IN_TEN)]


def sandbox(inputs: Inputs) -> list[Job]:
    return [replace(nothing(inputs, inputs.large(), SANDBOX), sandbox=True)]


def attempt(inputs: Inputs) -> list[Job]:
    command = shlex.join(["sh", "-ec", f"echo >>Makefile; echo new >{OUTPUT}; cksum Makefile {OUTPUT}"])
    job = Job(inputs.large(), [command], [Row("a small attempt on the Linux tree, discarded")], whole_runs=1)
    return [replace(job, creates=[OUTPUT], edits=["Makefile"], undo="git worktree prune")]


# Growth with the tree, and with the changes

NOTHING, ONE_FILE = "`true`, whole run", "one-file attempt with its report, whole run"
PLACES = list(product((False, True), (SMALL, HUGE)))


def flat_in_tree_size(*titles: str) -> list[Target]:
    return [
        Target(f"{title}, {place(HUGE, without_git)}", 1.5, over_row=f"{title}, {place(SMALL, without_git)}")
        for title, without_git in product(titles, (False, True))
    ]


def one_file(inputs: Inputs) -> list[Job]:
    name, jobs = generated_name(0), []
    for without_git, files in PLACES:
        tree, where = inputs.generated(files), place(files, without_git)
        empty = replace(nothing(inputs, tree, f"{NOTHING}, {where}"), without_git=without_git)
        edit = replace(empty, steps=[f"sh -c 'echo >>{name}'"], rows=[Row(f"{ONE_FILE}, {where}")], report=True)
        jobs += [empty, replace(edit, check=f"cksum {name}", edits=[name])]
    return jobs


def edit_files(inputs: Inputs, files: int, changes: int, where: str) -> list[Job]:
    """The same edits twice: committed, and rolled back."""
    names = [generated_name(number) for number in range(inputs.scaled(changes))]
    listing = quote(inputs.listing(names))
    step = f'while read -r name; do echo >>"$name"; done <{listing}'
    job = Job(inputs.generated(files), [step], [ending_row(f"rollback, {where}")], edits=names)
    commit = replace(job, rows=[ending_row(f"commit, {where}")], commit=True)
    return [replace(each, check=f"xargs -a {listing} cksum") for each in (commit, job)]


def tree_size(inputs: Inputs) -> list[Job]:
    return [
        replace(job, without_git=without_git)
        for without_git, files in PLACES
        for job in edit_files(inputs, files, 2000, f"2,000 edits, {place(files, without_git)}")
    ]


def total_and_memory(what: str) -> list[Row]:
    return [Row(f"make and commit, {what}", with_ending), memory_row(f"peak memory, {what}")]


def edits(count: int) -> str:
    return "1 edit" if count == 1 else f"{count:,} edits"


def changes(inputs: Inputs, *counts: int) -> list[Job]:
    jobs = []
    for count in counts:
        commit, rollback = edit_files(inputs, 100_000, count, edits(count))
        jobs += [replace(commit, rows=[*total_and_memory(edits(count)), *commit.rows]), rollback]
    return jobs


def flat(inputs: Inputs, count: int) -> list[Job]:
    step = f'for name in $(seq {inputs.scaled(count)}); do echo "$name" >"{OUTPUT}/$name"; done'
    rows = total_and_memory(f"{count:,} new files in one directory")
    job = Job(inputs.generated(SMALL), [step], rows, describe(OUTPUT), commit=True)
    return [replace(job, prepare=f"mkdir {OUTPUT}", creates=[OUTPUT])]


def linear(what: str, *titles: str) -> list[Target]:
    return [Target(f"{title}, 100,000 {what}", 12, over_row=f"{title}, 10,000 {what}") for title in titles]


# The trash, and attempts of many runs

QUIET_ROLLBACK, KEPT_ROLLBACK = "rollback with no report", "`rollback` of a kept attempt"
RUNS, APPENDS, LOG_LINES, LINE_BYTES = 500, 200, 50_000, 100
RUNS_ROOM, APPENDS_ROOM = f"room of {RUNS} runs that each add a file", f"room of {APPENDS} appends to a 5 MB file"
EARLY_START, LATE_START = "start of the 5th run", f"start of the {RUNS}th run"


def to_trash(inputs: Inputs) -> list[Job]:
    jobs = []
    for count in (1, 100_000):
        what = edits(count)
        _, job = edit_files(inputs, 100_000, count, what)
        kept = Row(f"{KEPT_ROLLBACK}, {what}", lambda sample: sample.kept_rollback_ms)
        rows = [ending_row(f"{QUIET_ROLLBACK}, {what}"), kept]
        # A job that is listed again gives one more sample, and a single edit is quick to make.
        jobs += [replace(job, rows=rows, report=False, kept_rollbacks=3)] * (repeats(inputs) if count == 1 else 1)
    return jobs


def flat_in_edits(*titles: str) -> list[Target]:
    return [Target(f"{title}, {edits(100_000)}", 3, over_row=f"{title}, {edits(1)}") for title in titles]


def one_attempt(inputs: Inputs, runs: int, file: str, rows: list[Row]) -> Job:
    """Each run prints at once, to show that it has started, and adds a line to `file`, where `{}` is its number."""
    steps = [
        f"echo started; printf '%0{LINE_BYTES - 1}d\\n' {number} >>{OUTPUT}/{file.format(number)}"
        for number in range(12 if inputs.quick else runs)
    ]
    job = Job(inputs.generated(10), steps, rows, describe(OUTPUT), commit=True, continued=True, report=False)
    return replace(job, prepare=f"mkdir {OUTPUT}", creates=[OUTPUT])


def room_row(title: str) -> Row:
    return Row(title, lambda sample: sample.stored_mib, "MiB")


def room_target(title: str, lines: int, runs: int) -> Target:
    """Twice the distinct bytes, and 4 KiB a run."""
    return Target(title, (2 * lines * LINE_BYTES + 4096 * runs) / (1 << 20))


def many_runs(inputs: Inputs) -> list[Job]:
    # One run is too short to time, so each figure is the median of five.
    early = Row(EARLY_START, lambda sample: median(sample.start_ms[2:7]))
    late = Row(LATE_START, lambda sample: median(sample.start_ms[-5:]))
    return [one_attempt(inputs, RUNS, "{}", [early, late, room_row(RUNS_ROOM)])]


def appends(inputs: Inputs) -> list[Job]:
    job = one_attempt(inputs, APPENDS, "log", [room_row(APPENDS_ROOM)])
    fill = f"seq -f %0{LINE_BYTES - 1}.0f {inputs.scaled(LOG_LINES)} >{OUTPUT}/log"
    return [replace(job, prepare=f"{job.prepare}; {fill}")]


# Storage, memory and rest

RENAME, CHMOD = "rename a 30,000-file directory", "chmod a 4 GiB file"
WALK_LINUX, WALK_HUGE = "walk the Linux tree", "walk 1,000,000 files"
IDLE = "processor time of a mount idle for 2 s"


def no_copy(inputs: Inputs) -> list[Job]:
    def job(tree: Path, title: str, step: str, check: str, undo: str) -> Job:
        rows = [Row(f"{title}, commit included", with_ending), room_row(f"{title}, stored")]
        return Job(tree, [step], rows, check, commit=True, weigh_storage=True, undo=undo)

    # The plain run moves the same files, so equal inode numbers show that the commit copied none.
    inodes = "ls; find moved -printf '%p %i %s\\n'"
    return [
        job(inputs.generated(30_000), RENAME, "mv drivers moved", inodes, "[ ! -e moved ] || mv moved drivers"),
        job(inputs.big_file(4096), CHMOD, "chmod 755 big", "stat -c '%a %i %s' big", "chmod 644 big"),
    ]


def walk(tree: Path, title: str) -> list[Job]:
    step = "find . -path ./.git -prune -o -type f -printf '%s\\n' | awk '{ bytes += $1 } END { print NR, bytes }'"
    return [Job(tree, [step], [Row(title), memory_row(f"{title}, peak memory")])]


def idle(inputs: Inputs) -> list[Job]:
    # The first pause lets whatever `git status` set going come to rest.
    pauses = ["sleep 0.01"] * 2 if inputs.quick else ["sleep 1", "sleep 2"]
    return [Job(inputs.large(), ["git status --porcelain", *pauses], [Row(IDLE, lambda sample: sample.cpu_ms)])]


BUILD_TOOLS = {name: name for name in ("make", "gcc", "flex", "bison", "bc")}

WORKLOADS = {
    "status": Workload(status, [*against_peers(f"{STATUS}, first", 3.5), *against_peers(f"{STATUS}, again", 1.2)]),
    "search": Workload(
        search,
        [*against_peers(f"{SEARCH}, first", 6), *against_peers(f"{SEARCH}, again", 1.3)],
        rounds=3,
        tools={"rg": "ripgrep"},
    ),
    "untar": Workload(untar, against_peers(UNTAR, 4), rounds=3),
    "sed": Workload(sed, [*against_peers(SED, 2.5), Target(SED_COMMIT, 1 / 3, SED_EDIT, PLAIN)], rounds=3),
    "big-write": Workload(write(BIG_WRITE, "1M", 512), against_peers(BIG_WRITE, 3), rounds=3),
    "small-writes": Workload(write(SMALL_WRITES, "512", 100_000), against_peers(SMALL_WRITES, 1.3), rounds=3),
    "make": Workload(make, against_peers(MAKE, 1.08, of_fuse_overlayfs=1), rounds=1, tools=BUILD_TOOLS),
    "npm": Workload(npm, rounds=1, tools={"npm": "npm"}),
    "remove": Workload(remove, rounds=2, warm_up=False, tools={"npm": "npm"}),
    "cargo": Workload(cargo, rounds=1),
    "start": Workload(start, [Target(START, 3, over_contender=BWRAP)], (*OVERLAYS, BWRAP)),
    "sandbox": Workload(sandbox, [Target(SANDBOX, 2, over_contender=BWRAP)], (*OURS, BWRAP)),
    "attempt": Workload(attempt, contenders=(*OVERLAYS, COPY, WORKTREE, STASH), rounds=1),
    "one-file": Workload(one_file, flat_in_tree_size(NOTHING, ONE_FILE), [ROOT], rounds=2, warm_up=False),
    "tree-size": Workload(
        tree_size, flat_in_tree_size("commit, 2,000 edits", "rollback, 2,000 edits"), [ROOT], rounds=2, warm_up=False
    ),
    "changes": Workload(lambda inputs: changes(inputs, 1, 2000), (), [ROOT], rounds=3, warm_up=False),
    "changes-10k": Workload(lambda inputs: changes(inputs, 10_000), (), [ROOT], rounds=1, warm_up=False),
    "changes-100k": Workload(
        lambda inputs: changes(inputs, 100_000),
        [*linear("edits", "make and commit", "peak memory", "commit", "rollback"), *flat_in_edits("rollback")],
        [ROOT],
        rounds=1,
        warm_up=False,
    ),
    "flat-10k": Workload(lambda inputs: flat(inputs, 10_000), (), [ROOT], rounds=1, warm_up=False),
    "flat-100k": Workload(
        lambda inputs: flat(inputs, 100_000),
        linear("new files in one directory", "make and commit", "peak memory"),
        [ROOT],
        rounds=1,
        warm_up=False,
    ),
    "trash": Workload(
        to_trash, flat_in_edits(QUIET_ROLLBACK, KEPT_ROLLBACK), [ROOT], rounds=1, warm_up=False, with_baseline=False
    ),
    "runs": Workload(
        many_runs,
        [room_target(RUNS_ROOM, RUNS, RUNS), Target(LATE_START, 2, over_row=EARLY_START)],
        [ROOT],
        rounds=1,
        warm_up=False,
    ),
    "appends": Workload(
        appends, [room_target(APPENDS_ROOM, LOG_LINES + APPENDS, APPENDS)], [ROOT], rounds=1, warm_up=False
    ),
    "exec": Workload(live.nothing, live.EXEC_TARGETS, (*OURS, BWRAP), rounds=3, with_baseline=False),
    "exec-status": Workload(live.status, live.STATUS_TARGETS, OURS, with_baseline=False),
    "checkpoint": Workload(live.by_size, live.SIZE_TARGETS, [ROOT], rounds=1, warm_up=False, with_baseline=False),
    "checkpoints": Workload(live.by_count, live.COUNT_TARGETS, [ROOT], rounds=2, warm_up=False, with_baseline=False),
    "fork": Workload(live.fork, live.FORK_TARGETS, [ROOT], rounds=1, warm_up=False, with_baseline=False),
    "warm": Workload(warm.whole_runs, warm.TARGETS, (*OURS, OVERLAYFS), with_baseline=False, tools={"rg": "ripgrep"}),
    "warm-after": Workload(
        warm.after_changes, warm.AFTER_TARGETS, OURS, rounds=3, with_baseline=False, tools={"rg": "ripgrep"}
    ),
    "download": Workload(download.jobs, download.TARGETS, OURS, with_baseline=False, tools=download.TOOLS),
    # The allowance is for the journal and the undo record.
    "no-copy": Workload(no_copy, [Target(f"{title}, stored", 1) for title in (RENAME, CHMOD)], [ROOT], rounds=3),
    "walk": Workload(
        lambda inputs: walk(inputs.large(), WALK_LINUX), [Target(f"{WALK_LINUX}, peak memory", 64)], rounds=2
    ),
    "walk-million": Workload(
        lambda inputs: walk(inputs.generated(HUGE), WALK_HUGE), [Target(f"{WALK_HUGE}, peak memory", 500)], [ROOT], 1
    ),
    # The allowance is for waking when the pause begins and ends.
    "idle": Workload(idle, [Target(IDLE, 1)], (*OURS, FUSE_OVERLAYFS), rounds=1, warm_up=False),
}
