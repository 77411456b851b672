"""What is timed. A new row of the table is a new entry here."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from inputs import Inputs

# The one place in a tree where a job may write. It is removed after a run in the plain directory.
OUTPUT = "bench-output"


@dataclass(frozen=True)
class Job:
    """Shell commands that run one after another in one fresh mount. What they print must match the plain run's."""

    tree: Path
    # The command of each row, by the row's title.
    steps: Mapping[str, str]
    # Runs last, untimed, to print what the steps wrote.
    check: str = "true"
    # Time the only step from outside, with mounting and unmounting, instead of inside the mount.
    whole: bool = False


@dataclass(frozen=True)
class Workload:
    jobs: Callable[[Inputs], list[Job]]
    # The Debian package of each program that it needs.
    tools: Mapping[str, str] = field(default_factory=dict)
    # Two rows whose ratio matters more than either's ratio to the plain directory.
    compare: tuple[str, str] | None = None


START_LARGE, START_SMALL = "`true`, whole run, large tree", "`true`, whole run, ten files"


def first_and_again(tree: Path, title: str, command: str) -> list[Job]:
    return [Job(tree, {f"{title}, first": command, f"{title}, again": command})]


def status(inputs: Inputs) -> list[Job]:
    return first_and_again(inputs.large(), "`git status`", "git status --porcelain --branch")


def search(inputs: Inputs) -> list[Job]:
    # Debian's Linux source has a .gitignore that hides every file.
    return first_and_again(inputs.large(), "`rg`", "rg --no-ignore --count EXPORT_SYMBOL_GPL .")


def untar(inputs: Inputs) -> list[Job]:
    command = f"mkdir {OUTPUT} && tar -xf {shlex.quote(str(inputs.archive()))} --no-same-owner -C {OUTPUT}"
    check = f"find {OUTPUT} -printf '%p %y %m %l\\n' -type f -printf '%p %T@\\n' -exec cksum {{}} +"
    return [Job(inputs.large(), {"untar `drivers/net`": command}, check)]


def start(inputs: Inputs) -> list[Job]:
    trees = {START_LARGE: inputs.large(), START_SMALL: inputs.generated(10)}
    return [Job(tree, {title: "true"}, whole=True) for title, tree in trees.items()]


WORKLOADS = {
    "status": Workload(status, {"git": "git"}),
    "search": Workload(search, {"rg": "ripgrep"}),
    "untar": Workload(untar),
    "start": Workload(start, compare=(START_LARGE, START_SMALL)),
}
