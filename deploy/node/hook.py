#!/usr/bin/env python3
"""Makes an unmodified Crynux node start crynux-launch as its worker, and undoes that.

The stock worker updates itself by patching its own Python files, so none of them is touched. A
source or Docker install gets a .pth file in the worker's virtual environment, which Python runs
before the worker's script. A frozen build has its worker's program renamed, and a script put there.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

# The node kills a leftover worker only if its command line has this.
WORKER = "crynux_worker_process"
# Hooks that are installed already are known by this, so it must not change.
SIGNATURE = "# Written by crynux-launch's "
MARK = f"{SIGNATURE}deploy/node/hook.py, which also removes it."
# The stock worker that we run as a delegate is given another address.
NODE_PATH = "/manager/v1/worker/"


class HookError(Exception):
    pass


def write(path: Path, text: str, mode: int) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(256)


class SourceNode:
    def __init__(self, folder: Path) -> None:
        worker = folder / "worker"
        packages = sorted(worker.glob("venv/lib/python3*/site-packages"))
        if len(packages) != 1:
            raise HookError(f"{worker}/venv is not the worker's virtual environment")
        self.hook = packages[0] / "crynux_launch.pth"
        self.stock = [str(worker / "venv/bin/python"), str(worker / f"{WORKER}.py")]

    def install(self, launcher: str, arguments: list[str]) -> None:
        conditions = [
            f"sys.orig_argv[-1].endswith('{WORKER}.py')",
            f"os.environ.get('cw_node_url', '').endswith({NODE_PATH!r})",
            f"os.access({launcher!a}, os.X_OK)",
            f"os.execv({launcher!a}, {[WORKER, *arguments]!a})",
        ]
        write(self.hook, f"{MARK}\nimport os, sys; {' and '.join(conditions)}\n", 0o644)

    def remove(self) -> None:
        self.hook.unlink(missing_ok=True)


class FrozenNode:
    def __init__(self, folder: Path) -> None:
        self.hook = folder / WORKER / WORKER
        # In the same folder, where it looks for its libraries.
        self.renamed = self.hook.with_suffix(".stock")
        self.stock = [str(self.renamed if is_ours(self.hook) else self.hook)]

    def install(self, launcher: str, arguments: list[str]) -> None:
        script = (
            f"#!/bin/bash\n{MARK}\n"
            f'[[ -x {shlex.quote(launcher)} ]] || exec {shlex.quote(str(self.renamed))} "$@"\n'
            f"exec -a {WORKER} {shlex.join([launcher, *arguments])}\n"
        )
        write(self.hook, script, 0o755)

    def set_stock_aside(self) -> None:
        """An upgrade of the node puts a newer program in place of our script; that one is kept."""
        if not is_ours(self.hook):
            self.renamed.unlink(missing_ok=True)
            os.link(self.hook, self.renamed)
        self.stock = [str(self.renamed)]

    def remove(self) -> None:
        if is_ours(self.hook):
            self.renamed.replace(self.hook)
        self.renamed.unlink(missing_ok=True)


def find_node(folder: Path) -> SourceNode | FrozenNode:
    if (folder / WORKER / WORKER).is_file():
        return FrozenNode(folder)
    if (folder / "worker" / f"{WORKER}.py").is_file():
        return SourceNode(folder)
    raise HookError(
        f"{folder} has neither worker/{WORKER}.py nor {WORKER}/{WORKER}; "
        "give the folder that the node runs in"
    )


def find_launcher(given: Path | None) -> str:
    checkout = Path(__file__).resolve().parents[2]
    built = Path(os.environ.get("CARGO_TARGET_DIR", checkout / "target")) / "release"
    launcher = (given or built / "crynux-launch").resolve()
    for program in (launcher, launcher.with_name("crynux-rank")):
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise HookError(f"there is no {program}; run scripts/crynux-launch setup first")
    return str(launcher)


def read_config(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def worker_environment(folder: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """What the node gives its worker, as far as that bears on results."""
    variables = {name: value for name, value in inherited.items() if not name.startswith("GPT_")}
    variables["cw_data_dir__models__huggingface"] = str(folder / "tmp/huggingface")
    variables["cw_data_dir__models__external"] = str(folder / "tmp/external")
    setting = r"""\s*(?:export\s+)?WORKER_(\w+)\s*=\s*(?:"(.*?)"|'(.*?)'|(.*?))\s*(?:\s#.*)?"""
    for line in read_config(folder / "config/.env").splitlines():
        if match := re.fullmatch(setting, line):
            variables[match[1]] = match[2] or match[3] or match[4] or ""
    config = read_config(folder / "config/config.yml")
    reduces = re.search(r"""^\s+tp_fallback:\s*["']?reduce_gpus""", config, re.MULTILINE)
    variables["GPT_TP_FALLBACK"] = "reduce_gpus" if reduces else "device_map"
    return variables


def check_options(command: list[str], folder: Path) -> None:
    """Options that the launcher refuses would leave the node with no worker at all."""
    # The node has its own variables and folder, so a key in this shell's would not reach it.
    inherited = {name: value for name, value in os.environ.items() if "_API_KEY" not in name}
    given = worker_environment(folder, inherited)
    variables = {name: value for name, value in given.items() if name[:3].lower() != "cw_"}
    trial = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, check=False
    )
    # Without a node's variables, this is as far as good options get.
    if "cw_node_url" not in trial.stderr:
        said = trial.stderr.partition("\n")[0].removeprefix("error: ") or "it only prints help"
        raise HookError(f"crynux-launch would not start with these options: {said}")


def act(action: str, folder: Path, launcher: Path | None, options: list[str]) -> None:
    node = find_node(folder)

    def arguments(command: str) -> list[str]:
        records = folder / "crynux-launch/verified.json"
        delegate = f"exec {shlex.join(node.stock)}"
        return [command, "--delegate", delegate, "--records", str(records), *options]

    if action == "verify":
        program = find_launcher(launcher)
        os.execve(program, [program, *arguments("verify")], worker_environment(folder, os.environ))
    elif action == "install":
        program = find_launcher(launcher)
        check_options([program, *arguments("node")], folder)
        if isinstance(node, FrozenNode):
            node.set_stock_aside()
        node.install(program, arguments("node"))
    elif action == "remove":
        node.remove()
    worker = "crynux-launch" if is_ours(node.hook) else "the stock worker"
    print(f"From its next start, the node in {folder} runs {worker}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--launcher", type=Path, help="crynux-launch [default: this checkout's]")
    parser.add_argument("action", choices=["verify", "install", "remove", "status"])
    parser.add_argument("node", type=Path, help="the folder that the node runs in")
    parser.add_argument(
        "options", nargs=argparse.REMAINDER, help="for crynux-launch's verify or node command"
    )
    args = parser.parse_args()
    if args.options and args.action in ("remove", "status"):
        parser.error(f"{args.action} takes only the node's folder")
    try:
        act(args.action, args.node.resolve(), args.launcher, args.options)
    except (HookError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
