#!/usr/bin/env python3
"""Makes an unmodified Crynux node start crynux-launch as its worker, and undoes that.

The stock worker updates itself by patching its own Python files, so none of them is touched. A
source or Docker install gets a .pth file in the worker's virtual environment, which Python runs
before the worker's script. A frozen build has its worker's program renamed, and a script put there.
In a checkout, install and verify first build crynux-launch against the node's torch.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The node kills a leftover worker only if its command line has this.
WORKER = "crynux_worker_process"
# Hooks that are installed already are known by this, so it must not change.
SIGNATURE = "# Written by crynux-launch's "
MARK = f"{SIGNATURE}deploy/node/hook.py, which also removes it."
# The stock worker that we run as a delegate is given another address.
NODE_PATH = "/manager/v1/worker/"
# Starts the hook's line that tells `status` what was installed.
INSTALLED = "# Installed: "
# In the node's folder: the launcher's records, and beside them the tasks that it keeps to replay.
STATE = "crynux-launch"
CHECKOUT = Path(__file__).resolve().parent.parent.parent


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


def header(launcher: str, torch: str | None, options: list[str]) -> str:
    installed = {"launcher": launcher, "torch": torch, "options": options}
    return f"{MARK}\n{INSTALLED}{json.dumps(installed)}\n"


def read_config(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def read_header(hooks: list[Path]) -> dict[str, Any]:
    """Empty if there is no hook, or one that does not say."""
    _, found, rest = "".join(map(read_config, hooks)).partition(f"\n{INSTALLED}")
    return dict(json.loads(rest.partition("\n")[0])) if found else {}


class SourceNode:
    def __init__(self, folder: Path) -> None:
        worker = folder / "worker"
        packages = sorted(worker.glob("venv/lib/python3*/site-packages"))
        if len(packages) != 1:
            raise HookError(f"{worker}/venv is not the worker's virtual environment")
        self.packages = packages[0]
        # Python runs .pth files in the order of their names. Docker's own loads native libraries,
        # which the launcher should neither wait for nor inherit anything from.
        self.hook = self.packages / "0_crynux_launch.pth"
        self.stock = [str(worker / "venv/bin/python"), str(worker / f"{WORKER}.py")]
        self.torch_option = str(folder)

    def torch_version(self) -> str | None:
        source = read_config(self.packages / "torch/version.py")
        match = re.search(r"^__version__ = '(.*)'", source, re.MULTILINE)
        return match[1] if match else None

    def hooks(self) -> list[Path]:
        return sorted(filter(is_ours, self.packages.glob("*crynux_launch.pth")))

    def install(self, launcher: str, arguments: list[str], options: list[str]) -> None:
        conditions = [
            f"sys.orig_argv[-1].endswith('{WORKER}.py')",
            f"os.environ.get('cw_node_url', '').endswith({NODE_PATH!r})",
            f"os.access({launcher!a}, os.X_OK)",
            f"os.execv({launcher!a}, {[WORKER, *arguments]!a})",
        ]
        code = f"import os, sys; {' and '.join(conditions)}\n"
        write(self.hook, header(launcher, self.torch_version(), options) + code, 0o644)
        for hook in self.hooks():
            if hook != self.hook:
                hook.unlink()

    def remove(self) -> None:
        for hook in self.hooks():
            hook.unlink()


class FrozenNode:
    # Its own torch has no headers to build against, so the version that it pins is downloaded.
    torch_option = "2.12.0"

    def __init__(self, folder: Path) -> None:
        self.hook = folder / WORKER / WORKER
        # In the same folder, where it looks for its libraries.
        self.renamed = self.hook.with_suffix(".stock")
        self.stock = [str(self.renamed if is_ours(self.hook) else self.hook)]

    def torch_version(self) -> str:
        return self.torch_option

    def hooks(self) -> list[Path]:
        return [self.hook] if is_ours(self.hook) else []

    def install(self, launcher: str, arguments: list[str], options: list[str]) -> None:
        script = (
            f"#!/bin/bash\n{header(launcher, self.torch_version(), options)}"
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


def build(script: Path, torch_option: str) -> None:
    command = [str(script), "setup", "--torch", torch_option]
    print(f"Building crynux-launch for the node's torch: {shlex.join(command)}", file=sys.stderr)
    # It would outrank --torch.
    variables = {k: v for k, v in os.environ.items() if k != "CRYNUX_LAUNCH_LIBTORCH"}
    # Our own output may be verify's JSON.
    if subprocess.run(command, env=variables, stdout=sys.stderr, check=False).returncode != 0:
        raise HookError("the build failed, for the reason above; the node was not changed")


def missing_program(launcher: Path) -> Path | None:
    programs = (launcher, launcher.with_name("crynux-rank"))
    return next((it for it in programs if not (it.is_file() and os.access(it, os.X_OK))), None)


def prepare_launcher(given: Path | None, torch_option: str) -> str:
    script = CHECKOUT / "scripts/crynux-launch"
    # The Docker image has the programs, and nothing to build them from.
    if given is None and script.is_file():
        build(script, torch_option)
    built = Path(os.environ.get("CARGO_TARGET_DIR") or CHECKOUT / "target") / "release"
    launcher = (given or built / "crynux-launch").resolve()
    if program := missing_program(launcher):
        raise HookError(f"there is no {program}; run scripts/crynux-launch setup first")
    return str(launcher)


def worker_environment(folder: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """What the node gives its worker, as far as that bears on results."""
    variables = {name: value for name, value in inherited.items() if not name.startswith("GPT_")}
    variables["cw_data_dir__models__huggingface"] = str(folder / "tmp/huggingface")
    variables["cw_data_dir__models__external"] = str(folder / "tmp/external")
    setting = r"""\s*(?:export\s+)?WORKER_(\w+)\s*=\s*(?:"(.*?)"|'(.*?)'|(.*?))\s*(?:\s#.*)?"""
    for line in read_config(folder / "config/.env").splitlines():
        if match := re.fullmatch(setting, line):
            variables[match[1]] = match[2] or match[3] or match[4] or ""
    if (programs := folder / "worker/venv/bin").is_dir():
        variables["PATH"] = f"{programs}:{variables.get('PATH') or os.defpath}"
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


def find_fault(node: SourceNode | FrozenNode, folder: Path) -> str | None:
    """Why the hook's launcher cannot run tasks itself, as after an upgrade of the node."""
    if not (installed := read_header(node.hooks())):
        return "the hook does not say which torch it was installed for"
    launcher = Path(installed["launcher"])
    if program := missing_program(launcher):
        return f"there is no {program}"
    if (torch := node.torch_version()) != installed["torch"]:
        return f"the node's torch was {installed['torch']}, and is now {torch or 'missing'}"
    # With a rank beside the launcher, this installs nothing and only tries that rank.
    command = [str(launcher), "setup", "--torch", node.torch_option]
    variables = worker_environment(folder, os.environ)
    trial = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if trial.returncode != 0:
        return trial.stderr.strip().removeprefix("error: ") or f"{launcher} does not start"
    return None


def delete_replays(folder: Path) -> None:
    replays = folder / STATE / "replays"
    if replays.exists():
        shutil.rmtree(replays)
        print(f"Deleted the tasks kept in {replays}, which held prompts.")
        if (folder / "tmp/crynux_worker.pid").exists():
            print("A running node keeps more of them, so run this again once it has stopped.")


def act(action: str, folder: Path, launcher: Path | None, options: list[str]) -> None:
    node = find_node(folder)
    earlier = read_header(node.hooks()).get("options", [])
    if action == "install":
        # An update must not undo a choice such as --no-self-verify.
        options = options or earlier

    def arguments(command: str) -> list[str]:
        records = folder / STATE / "verified.json"
        delegate = f"exec {shlex.join(node.stock)}"
        return [command, "--delegate", delegate, "--records", str(records), *options]

    if action == "verify":
        program = prepare_launcher(launcher, node.torch_option)
        os.execve(program, [program, *arguments("verify")], worker_environment(folder, os.environ))
    elif action == "install":
        program = prepare_launcher(launcher, node.torch_option)
        check_options([program, *arguments("node")], folder)
        if isinstance(node, FrozenNode):
            node.set_stock_aside()
        node.install(program, arguments("node"), options)
        if earlier and earlier != options:
            print(f"These options replace the earlier ones, which were: {shlex.join(earlier)}")
    elif action == "remove":
        node.remove()
        delete_replays(folder)
    hooks = node.hooks()
    worker = "crynux-launch" if hooks else "the stock worker"
    print(f"From its next start, the node in {folder} runs {worker}.")
    if installed := read_header(hooks).get("options"):
        print(f"Its options are: {shlex.join(installed)}")
    if action == "status" and hooks and (fault := find_fault(node, folder)):
        print(f"Its tasks may all go to the stock worker until you run install again: {fault}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--launcher", type=Path, help="use this crynux-launch, and build none")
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
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
