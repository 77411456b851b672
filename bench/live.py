"""The jobs that run in a live attempt, and their targets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from inputs import Inputs
from model import ATTEMPT, BWRAP, PLAIN, Call, Job, Row, Target

OUTPUT = "bench-output"
EXEC, SANDBOXED_EXEC = "`exec -- true`", "`exec -- true`, sandboxed"
STATUS = "`git status`, second `exec`"
CHECKPOINT, RETURN = "checkpoint of 10 changed files", "return to that checkpoint"
EMPTY, LARGE = "in an empty attempt", "in an attempt of 100,000 changes"
FRESH, WORN = "after no checkpoints", "after 1,000 checkpoints"
CONTENTS, FORK = "room of an attempt that wrote 256 MiB", "room that its fork adds"

EXEC_TARGETS = [Target(title, 2, over_contender=BWRAP) for title in (EXEC, SANDBOXED_EXEC)]
STATUS_TARGETS = [Target(STATUS, 1.3, over_contender=PLAIN)]
SIZE_TARGETS = [Target(f"{title}, {LARGE}", 2, over_row=f"{title}, {EMPTY}") for title in (CHECKPOINT, RETURN)]
COUNT_TARGETS = [Target(f"{title}, {WORN}", 1.2, over_row=f"{title}, {FRESH}") for title in (EXEC, CHECKPOINT, RETURN)]
# The allowance is for the fork's log.
FORK_TARGETS = [Target(FORK, 0.01, over_row=CONTENTS)]


def live_job(tree: Path, calls: Sequence[Call]) -> Job:
    """It has a row for each title that the calls name, with the median of their figures."""

    def row(title: str, unit: str) -> Row:
        return Row(title, lambda sample: median(sample.figures[title]) if title in sample.figures else None, unit)

    units = {call.row: "MiB" if call.is_weighed else "ms" for call in calls if call.row}
    return Job(tree, [], [row(*each) for each in units.items()], calls=calls, report=False)


def writing_job(inputs: Inputs, calls: Sequence[Call]) -> Job:
    return replace(live_job(inputs.generated(10), calls), prepare=f"mkdir {OUTPUT}", creates=[OUTPUT])


def script(text: str) -> list[str]:
    return ["sh", "-ec", f"cd {OUTPUT}; {text}"]


def verb(name: str, *more: str, row: str | None = None) -> Call:
    return Call([name, ATTEMPT, *more], is_verb=True, row=row)


def repeats(inputs: Inputs) -> int:
    return 2 if inputs.quick else 21


def nothing(inputs: Inputs) -> list[Job]:
    return [
        replace(live_job(inputs.large(), [Call(["true"], row=title)] * repeats(inputs)), sandbox=sandbox)
        for title, sandbox in ((EXEC, False), (SANDBOXED_EXEC, True))
    ]


def status(inputs: Inputs) -> list[Job]:
    first = Call(["git", "status", "--porcelain", "--branch"])
    return [live_job(inputs.large(), [first, replace(first, row=STATUS)])]


def write_ten(text: str) -> list[str]:
    return script(f"for name in 0 1 2 3 4 5 6 7 8 9; do echo {text} >$name; done")


def there_and_back(inputs: Inputs, checkpoints: int, where: str) -> list[Call]:
    """The plain directory never gets the writes that a return discards, so equal checksums show that it worked."""
    calls = []
    for number in range(checkpoints + 1, checkpoints + 1 + repeats(inputs)):
        calls += [
            Call(write_ten(f"kept {number}")),
            verb("checkpoint", row=f"{CHECKPOINT}, {where}"),
            verb("exec", "--", *write_ten("discarded")),
            verb("rollback", f"--to={number}", row=f"{RETURN}, {where}"),
            Call(script("cksum ?")),
            verb("exec", "--", "true", row=f"{EXEC}, {where}"),
        ]
    return calls


def by_size(inputs: Inputs) -> list[Job]:
    # Each directory gets 100 files.
    each = 'mkdir "d$folder"; for name in $(seq 100); do echo "$name" >"d$folder/$name"; done'
    fill = Call(script(f"for folder in $(seq {inputs.scaled(1000)}); do {each}; done"))
    return [
        writing_job(inputs, [*first, verb("checkpoint"), *there_and_back(inputs, 1, where)])
        for first, where in (([], EMPTY), ([fill], LARGE))
    ]


def by_count(inputs: Inputs) -> list[Job]:
    jobs = []
    for count, where in ((0, FRESH), (12 if inputs.quick else 1000, WORN)):
        earlier = [verb("exec", "--checkpoint", "--", *script(f"echo {n} >{n % 10}")) for n in range(count)]
        jobs.append(writing_job(inputs, [*earlier, *there_and_back(inputs, count, where)]))
    return jobs


def fork(inputs: Inputs) -> list[Job]:
    fill = script(f"for name in $(seq {2 if inputs.quick else 64}); do yes $name | head -c 4M >$name; done")
    calls = [Call(fill, row=CONTENTS, is_weighed=True), replace(verb("fork", "other", row=FORK), is_weighed=True)]
    return [writing_job(inputs, [*calls, Call(script("cksum *"))])]
