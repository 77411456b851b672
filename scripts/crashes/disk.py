"""A disk that can lose its power."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from crashes.host import Broken, run, wait_for_orphans

EXT4_IOC_SHUTDOWN = 0x8004587D
EXT4_GOING_FLAGS_NOLOGFLUSH = 2


class Disk:
    """An ext4 image, which can be put back to a saved state and can lose its power."""

    def __init__(self, place: Path) -> None:
        self.place, self.image, self.saved = place, place.with_suffix(".image"), place.with_suffix(".saved")
        place.mkdir()
        run("mkfs.ext4", "-q", "-b", "4096", "-N", "16384", "-E", "lazy_itable_init=0", self.image, "96M")

    def save(self) -> None:
        run("cp", "--sparse=always", self.image, self.saved)

    def restore(self) -> None:
        # A new file, since the last loop device may not have let go of the old one yet.
        run("cp", "--sparse=always", "--remove-destination", self.saved, self.image)

    @contextmanager
    def mounted(self) -> Iterator[None]:
        run("mount", "-t", "ext4", "-o", "loop,noatime", self.image, self.place)
        try:
            yield
        finally:
            wait_for_orphans()
            run("umount", self.place)

    def flush_journal(self) -> None:
        """As another program's fsync does: this makes renames durable, but not the contents of unsynced files."""
        with (self.place / "bystander").open("wb") as file:
            os.fsync(file)

    def cut_power(self) -> None:
        descriptor = os.open(self.place, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # On any other filesystem this call would stop the machine, so ask the kernel what backs this very device.
            device = os.fstat(descriptor).st_dev
            backing = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file")
            if not backing.exists() or backing.read_text().strip() != str(self.image):
                raise Broken(f"{self.place} is not on {self.image}, so its power is not cut")
            fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", EXT4_GOING_FLAGS_NOLOGFLUSH))
        finally:
            os.close(descriptor)
