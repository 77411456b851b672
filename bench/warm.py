"""The jobs that run on a warm mount, and their targets."""

import shlex
from dataclasses import replace

from host import run
from inputs import Inputs
from model import OVERLAYFS, PLAIN, Job, Row, Target

STATUS, SEARCH = "whole `--warm` run of `git status`", "whole `--warm` run of `rg`"
# Debian's Linux source has a .gitignore that hides every file.
COMMANDS = {STATUS: "git status --porcelain --branch", SEARCH: "rg --no-ignore --count EXPORT_SYMBOL_GPL ."}
ROLLBACK, COMMIT = "after a rollback of 100 files", "after a commit of 100 files"

TARGETS = [
    Target(STATUS, 1.4, over_contender=PLAIN),
    Target(SEARCH, 1.5, over_contender=PLAIN),
    *(Target(title, 1, over_contender=OVERLAYFS) for title in COMMANDS),
]
AFTER_TARGETS = [
    Target(f"{title}, {when}", 1.6, over_contender=PLAIN) for title in COMMANDS for when in (ROLLBACK, COMMIT)
]


def warm_job(inputs: Inputs, command: str, title: str) -> Job:
    runs = 2 if inputs.quick else 5
    return Job(inputs.large(), [command], [Row(title)], commit=True, whole_runs=runs, is_warm=True)


def whole_runs(inputs: Inputs) -> list[Job]:
    return [warm_job(inputs, command, title) for title, command in COMMANDS.items()]


def after_changes(inputs: Inputs) -> list[Job]:
    """The files are spread over the tree, so that few share a directory."""
    sources = run(["git", "ls-files", "*.c"], inputs.large()).splitlines()
    files = sources[:: max(1, len(sources) // 100)][:100]
    edit = f"xargs -a {shlex.quote(str(inputs.listing(files)))} sed -i '1i // EXPORT_SYMBOL_GPL'"
    return [
        job
        for title, command in COMMANDS.items()
        for job in (
            replace(warm_job(inputs, command, f"{title}, {ROLLBACK}"), rolled_back_first=edit),
            replace(warm_job(inputs, command, f"{title}, {COMMIT}"), committed_first=edit, edits=files),
        )
    ]
