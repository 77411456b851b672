"""Taking one sample: one job, under one contender, in a fresh mount."""

import json
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from contenders import Contender, Setting
from host import BenchError, run
from inputs import Inputs
from workloads import OUTPUT, Job

STOPWATCH = Path(__file__).resolve().with_name("stopwatch.py")
# A whole run takes milliseconds, so one sample of it is the median of several.
WHOLE_RUNS = 11


@dataclass(frozen=True)
class Sample:
    seconds: dict[str, float]
    outputs: list[str]


def measure(job: Job, contender: Contender, binary: Path, inputs: Inputs) -> Sample:
    @contextmanager
    def fresh_prefix() -> Iterator[list[str]]:
        shutil.rmtree(job.tree / OUTPUT, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="layer-", dir=inputs.cache) as scratch:
            prefix = contender.prefix(Setting(job.tree, Path(scratch), binary))
            yield prefix
        if (job.tree / OUTPUT).exists():
            shutil.rmtree(job.tree / OUTPUT)
            if prefix:
                raise BenchError(f"{shlex.join(prefix)} wrote to the real tree")

    if not job.whole:
        with fresh_prefix() as prefix:
            answer = run([*prefix, sys.executable, STOPWATCH, *job.steps.values(), job.check], job.tree)
        if not answer:
            raise BenchError(f"{shlex.join(prefix)} succeeded without running its command")
        seconds, outputs = zip(*json.loads(answer), strict=True)
        return Sample(dict(zip(job.steps, seconds[:-1], strict=True)), list(outputs))

    [(title, command)] = job.steps.items()
    times, printed = [], set()
    for _ in range(1 if inputs.quick else WHOLE_RUNS):
        with fresh_prefix() as prefix:
            started = time.perf_counter()
            printed.add(run([*prefix, *shlex.split(command)], job.tree))
            times.append(time.perf_counter() - started)
    return Sample({title: statistics.median(times)}, sorted(printed))
