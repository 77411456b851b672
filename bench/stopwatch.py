"""Runs inside the mount: times each shell command given, and prints the seconds and a digest of its output as JSON."""

import hashlib
import json
import subprocess
import sys
import time


def timed(command: str) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run(["sh", "-ec", command], stdout=subprocess.PIPE, check=True).stdout
    seconds = time.perf_counter() - started
    # Parallel searches and directory listings have no fixed order.
    lines = sorted(output.splitlines())
    digest = hashlib.sha256(b"\n".join(lines)).hexdigest()[:16]
    return seconds, f"{len(lines)} lines, {digest}"


if __name__ == "__main__":
    json.dump([timed(command) for command in sys.argv[1:]], sys.stdout)
