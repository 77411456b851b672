"""A builder whose every state is known: a seeded series of operations, and a model of what each does.

As a program it performs a part of one series, notes when each operation ended, and can then wait to be killed.
"""

import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PAGE = 4096
# Too large to stay in the layer's memory.
LARGE, LARGE_BYTES = "large", 1 << 20

# The bytes of each file, and None for each directory.
Tree = dict[str, bytes | None]


@dataclass(frozen=True)
class Operation:
    # One of write, truncate, rename, unlink, mkdir and rmdir. A write makes its file if there is none.
    kind: str
    path: str
    to: str = ""
    offset: int = 0
    data: bytes = b""

    def perform(self) -> None:
        path = Path(self.path)
        match self.kind:
            case "write":
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
                if os.pwrite(descriptor, self.data, self.offset) != len(self.data):
                    raise OSError(f"a short write to {path}")
                os.close(descriptor)
            case "truncate":
                os.truncate(path, self.offset)
            case "rename":
                path.rename(self.to)
            case "unlink":
                path.unlink()
            case "mkdir":
                path.mkdir()
            case "rmdir":
                path.rmdir()

    def partial_states(self, tree: Tree) -> Iterator[Tree]:
        """A new file is empty at first, and the kernel may pass a write on page by page. The rest are atomic."""
        if self.kind == "write":
            if self.path not in tree:
                yield tree | {self.path: b""}
            for length in range(PAGE - self.offset % PAGE, len(self.data), PAGE):
                yield Operation("write", self.path, offset=self.offset, data=self.data[:length]).applied(tree)

    def applied(self, tree: Tree) -> Tree:
        old = tree.get(self.path) or b""
        match self.kind:
            case "write":
                return tree | {self.path: old[: self.offset] + self.data + old[self.offset + len(self.data) :]}
            case "truncate":
                return tree | {self.path: old[: self.offset]}
            case "rename":
                moved = {path for path in tree if f"{path}/".startswith(f"{self.path}/")}
                stayed = {path: node for path, node in tree.items() if path not in moved}
                return stayed | {self.to + path.removeprefix(self.path): tree[path] for path in moved}
            case "mkdir":
                return tree | {self.path: None}
            case _:
                return {path: node for path, node in tree.items() if path != self.path}


def text(choose: random.Random, length: int) -> bytes:
    """Lines that are unlike any others. It is text so that overlay-run saves the old version too."""
    return choose.randbytes(length // 2 + 1).hex("\n", 40).encode()[:length]


def first_tree() -> Tree:
    choose = random.Random(0)
    folders: Tree = {f"old{folder}": None for folder in range(4)}
    files: Tree = {f"{folder}/{file}": text(choose, 30 * 4**file) for folder in folders for file in range(6)}
    return folders | files | {LARGE: text(choose, LARGE_BYTES)}


def next_operation(choose: random.Random, tree: Tree, new_name: str) -> Operation:
    folders = sorted(path for path, node in tree.items() if node is None)
    files = sorted(path for path, node in tree.items() if node is not None and path != LARGE)
    place = choose.choice(["", *(f"{folder}/" for folder in folders)]) + new_name
    data = text(choose, choose.choice([choose.randint(16, 200), choose.randint(16, 40_000)]))
    file, other = choose.sample(files, 2) if len(files) > 1 else ("", "")
    length, large = len(tree.get(file) or b""), len(tree[LARGE] or b"")
    options = [Operation("write", place, data=data)] * 3 + [Operation("mkdir", place)]
    options += [Operation("write", LARGE, offset=choose.randrange(large), data=data)] * 3
    options += [Operation("write", LARGE, offset=large, data=data)]
    if file:
        options += [Operation("write", file, offset=length, data=data)] * 2
        options += [Operation("write", file, offset=choose.randint(0, length), data=data)]
        options += [Operation("rename", file, place), Operation("rename", file, other), Operation("unlink", file)]
        options += [Operation("truncate", file, offset=length // 2)]
    if folders:
        folder = choose.choice(folders)
        if not any(path.startswith(f"{folder}/") for path in tree):
            options += [Operation("rmdir", folder)]
        if not place.startswith(f"{folder}/"):
            options += [Operation("rename", folder, place)]
    return choose.choice(options)


def series(seed: str, count: int) -> list[Operation]:
    """The first `count` operations of the series that `seed` names."""
    choose, tree, operations = random.Random(seed), first_tree(), []
    for number in range(count):
        operations.append(next_operation(choose, tree, f"new{number}"))
        tree = operations[-1].applied(tree)
    return operations


def states(operations: list[Operation]) -> Iterator[tuple[int, Tree]]:
    """Every state that the tree passes through, in order, with the number of operations that are complete in it."""
    tree = first_tree()
    yield 0, tree
    for done, operation in enumerate(operations):
        yield from ((done, partial) for partial in operation.partial_states(tree))
        tree = operation.applied(tree)
        yield done + 1, tree


def main(seed: str, first: str, end: str, progress: str = "") -> None:
    """With `progress`, it pauses between bursts and never ends. That file gets the start's time, and each end's."""
    operations, choose = series(seed, int(end))[int(first) :], random.Random(seed)
    with Path(progress or os.devnull).open("w", buffering=1) as times:
        print(time.monotonic(), file=times)
        for operation in operations:
            operation.perform()
            print(time.monotonic(), file=times)
            if progress and choose.random() < 0.2:
                time.sleep(choose.expovariate(1 / 0.015))
    if progress:
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
