#!/usr/bin/env python3
"""A harness on a live attempt: run each tool call, keep those that pass the tests, and rewind the others.

    examples/agent_harness.py work 'cargo test' ./first-call ./second-call

The tree stays untouched. A call that is rewound is left in a fork, for you to read. $OVERLAY_RUN names the program,
if it is not on PATH.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

PROGRAM = os.environ.get("OVERLAY_RUN", "overlay-run")


def verb(*words: str) -> str:
    return subprocess.run([PROGRAM, "--quiet", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass(frozen=True)
class Attempt:
    name: str

    def passes(self, command: str) -> bool:
        return subprocess.run([PROGRAM, "exec", self.name, "--", "sh", "-c", command], check=False).returncode == 0

    def checkpoint(self, label: str) -> int:
        return int(verb("checkpoint", self.name, f"--message={label}"))

    def rewind(self, number: int) -> None:
        verb("rollback", self.name, f"--to={number}", "--no-trash")

    def fork(self, name: str) -> "Attempt":
        verb("fork", self.name, name)
        return Attempt(name)


@contextmanager
def live(name: str) -> Iterator[Attempt]:
    verb("start", name)
    try:
        yield Attempt(name)
    finally:
        verb("stop", name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run each tool call, and rewind those that break the tests.")
    parser.add_argument("name", help="the attempt to begin or continue")
    parser.add_argument("test", help="a command that must exit 0")
    parser.add_argument("calls", nargs="+", help="commands that stand for an agent's tool calls")
    args = parser.parse_args()
    with live(args.name) as attempt:
        good = attempt.checkpoint("start")
        for index, call in enumerate(args.calls, 1):
            if attempt.passes(call) and attempt.passes(args.test):
                good = attempt.checkpoint(f"call {index}")
                print(f"call {index}: checkpoint {good}", flush=True)
            else:
                failed = attempt.fork(f"{attempt.name}-call-{index}")
                attempt.rewind(good)
                print(f"call {index}: rewound to {good}, and kept as {failed.name}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        # overlay-run has said why.
        sys.exit(error.returncode)
