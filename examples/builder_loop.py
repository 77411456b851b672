#!/usr/bin/env python3
"""A builder loop on `--report`: try each idea on the tree, and commit those that pass verification.

    examples/builder_loop.py 'cargo test' 'cargo fmt' ./first-idea ./second-idea

docs/report.schema.json describes the whole report. $OVERLAY_RUN names the program, if it is not on PATH.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypedDict


class Change(TypedDict):
    path: str
    by: list[str]


class Report(TypedDict):
    attempt: str
    outcome: str
    reason: str
    exit_code: int
    changes: list[Change]


def attempt(idea: str, verify: str, fix: str) -> Report:
    """Runs one attempt. The exit status may be the builder's own, so only the report tells what happened."""
    program = os.environ.get("OVERLAY_RUN", "overlay-run")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        options = ["--quiet", f"--report={path}", f"--verify={verify}", f"--fix={fix}"]
        status = subprocess.run([program, *options, "--", "sh", "-c", idea], check=False).returncode
        if not path.exists():
            sys.exit(f"{program} exited {status} without a report")
        report: Report = json.loads(path.read_bytes())
        return report


def main() -> int:
    parser = argparse.ArgumentParser(description="Try each idea, and commit those that pass verification.")
    parser.add_argument("verify", help="a command that must exit 0")
    parser.add_argument("fix", help="a command to run if it does not")
    parser.add_argument("ideas", nargs="+", help="commands that each try an improvement")
    args = parser.parse_args()
    for idea in args.ideas:
        report = attempt(idea, args.verify, args.fix)
        if report["reason"] in ("error", "interrupted"):
            return report["exit_code"]
        if report["outcome"] == "committed":
            print(f"committed: {idea}")
            for change in report["changes"]:
                print(f"  {change['path']} by {', '.join(change['by'])}")
        elif report["outcome"] == "rolled_back":
            print(f"rolled back: {idea}")
        else:
            print(f"kept as {report['attempt']}: {idea}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
