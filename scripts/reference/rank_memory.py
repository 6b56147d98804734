"""Samples the host memory of a launcher's ranks."""

import contextlib
from collections import defaultdict
from pathlib import Path

_FIELDS = {"status": ("RssAnon", "VmRSS", "VmHWM"), "smaps_rollup": ("Private_Dirty",)}


def children_of(parent: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            # After the name in brackets come the state and the parent.
            if int(stat.read_text().rpartition(")")[2].split()[1]) == parent:
                children.append(int(stat.parent.name))
    return children


class RankMemory:
    """The largest value seen of each field, in bytes, by process id."""

    def __init__(self) -> None:
        self.peaks: defaultdict[int, dict[str, int]] = defaultdict(dict)

    def sample(self, launcher: int) -> None:
        for pid in children_of(launcher):
            for file, fields in _FIELDS.items():
                # A rank may exit at any moment.
                with contextlib.suppress(OSError):
                    self._record(pid, Path(f"/proc/{pid}/{file}").read_text(), fields)

    def _record(self, pid: int, text: str, fields: tuple[str, ...]) -> None:
        peaks = self.peaks[pid]
        for line in text.splitlines():
            field, _, value = line.partition(":")
            if field in fields:
                peaks[field] = max(peaks.get(field, 0), int(value.split()[0]) * 1024)

    def private_bytes(self, pid: int) -> int:
        """Zero if the system shows neither field."""
        return max(self.peaks[pid].get(field, 0) for field in ("RssAnon", "Private_Dirty"))
