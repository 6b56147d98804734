"""One prompt through `run`, with its digest."""

from pathlib import Path

from reference import processes
from reference.files import read_json
from reference.gpu_check.caching_launch import Split
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.server import on_ranks
from reference.processes import Command
from reference.shapes import Json

# Every rank that waits for a peer takes turns on the card from the others.
GROUPS_AT_ONCE = 3


def on_split(harness: Harness, split: Split) -> Command:
    return [*on_ranks(harness, split.ranks), "--mode", split.mode.replace("_", "-")]


def run_prompt(harness: Harness, name: str, split: Split, options: Command) -> Json:
    """Returns the report."""
    log = harness.logs / f"speculation-{name}-{split.ranks}-{split.mode}"
    path = Path(f"{log}-report.json")
    arguments = ["run", "--digest", "--report", path, *on_split(harness, split), *options]
    processes.wait([harness.product.start(arguments, log)], harness.timeout)
    report: Json = read_json(path)
    if (report["mode"], report["world_size"], report["restarts"]) != (split.mode, split.ranks, 0):
        raise CheckError(f"{name} did not run as asked, or was restarted; see {path}")
    return report


def accepted_and_rejected(counts: Json) -> str:
    detail = f"{counts['accepted_tokens']} of {counts['drafted_tokens']} drafts accepted"
    if not 0 < counts["accepted_tokens"] < counts["drafted_tokens"]:
        raise CheckError(f"{detail}, which tests too little")
    return detail
