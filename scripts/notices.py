"""Writes the licence notices of all that the programs link, from the locked crates' own sources."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parent.parent
_PROGRAMS = ("crynux-launch", "crynux-rank")
_PLATFORM = "x86_64-unknown-linux-gnu"
# At any depth, since a crate keeps the C library that it builds in a folder.
_NOTICE = re.compile(r"((un)?licen[cs]e|copying|copyright|notice|patents)(?!.*\.rs$)", re.I)
_PREAMBLE = """\
crynux-launch and crynux-rank contain the Rust crates below, and the C libraries that some of them
build. Each folder here holds one crate's notices as they are in its source, and rust/ those of
Rust's standard library. libtorch and NVIDIA's libraries are not part of this archive.

This software is based in part on the work of the Independent JPEG Group.
"""

Crate = dict[str, Any]


def _output(*command: str) -> str:
    return subprocess.run(command, cwd=_ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def _linked() -> list[Crate]:
    """Other people's crates, less those that only build or test."""
    tree = ["cargo", "tree", "--locked", "--target", _PLATFORM, "--edges", "normal,no-proc-macro"]
    lines = _output(*tree, "--prefix", "none", *(f"--package={name}" for name in _PROGRAMS))
    linked = {tuple(line.split()[:2]) for line in lines.splitlines()}
    listing = ["cargo", "metadata", "--locked", "--format-version=1", "--filter-platform"]
    crates = json.loads(_output(*listing, _PLATFORM))["packages"]
    return [it for it in crates if it["source"] and (it["name"], f"v{it['version']}") in linked]


def _copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, copy)


def _gather(crate: Crate, folder: Path) -> str:
    """Copies its notices, and returns its entry in the index."""
    name, source = f"{crate['name']}-{crate['version']}", Path(crate["manifest_path"]).parent
    files = {path for path in source.rglob("*") if _NOTICE.match(path.name) and path.is_file()}
    if crate["license_file"]:
        files.add(source / crate["license_file"])
    if not files and not crate["license"]:
        sys.exit(f"error: {name} names no licence, so it cannot be passed on")
    for file in files:
        _copy(file, folder / name / file.relative_to(source))
    lines = [f"{name}: {crate['license'] or 'see its folder'}", *crate["authors"]]
    lines += filter(None, [crate["repository"], "" if files else "Its source has no notice."])
    return "\n  ".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    sysroot = Path(_output("rustc", "--print", "sysroot").strip())
    standard = sysroot / "share/doc/rust/COPYRIGHT-library.html"
    if not standard.is_file():
        sys.exit(f"error: {standard} is missing; package with a Rust that rustup has installed")
    _copy(standard, folder / "rust" / standard.name)
    entries = [_gather(crate, folder) for crate in _linked()]
    (folder / "README.txt").write_text("\n".join([_PREAMBLE, *entries]), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
