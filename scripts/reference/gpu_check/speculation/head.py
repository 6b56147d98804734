"""The prediction head's logits against those of a head made of transformers' layers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from reference.files import read_json
from reference.gpu_check.caching_launch import ONE_RANK, TENSOR_PARALLEL, Split
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.speculation.launch import accepted_and_rejected, run_prompt
from reference.processes import Command

# The logits have a deviation of about 4.
_TOLERANCE = 1e-3


def _compare(harness: Harness, name: str, split: Split) -> str:
    model = harness.models.with_head(name)
    expected = read_json(model / "expected-drafts.json")
    logits, file = np.array(expected["draft_logits"]), harness.scratch / f"{name}-{split.ranks}.f32"
    tokens, drafts, _ = logits.shape
    options: Command = ["--model", model, "--dtype", "float32", "--prompt", expected["prompt"]]
    options = [*options, "--temperature", 0, "--max-new-tokens", tokens, "--chunk-tokens", 64]
    options = [*options, "--speculate", drafts, "--draft-logits", file]
    report = run_prompt(harness, f"head-{name}", split, options)
    if report["completion_ids"] != [expected["completion_ids"]]:
        raise CheckError("the answer differs from transformers'")
    detail = accepted_and_rejected(report)
    rounds = [logits[it["after"] - 1, : len(it["drafts"])] for it in report["draft_rounds"]]
    error = np.abs(np.fromfile(file, "<f4") - np.concatenate(rounds).ravel()).max()
    detail = f"the largest error is {error:.1e} in {len(rounds)} rounds; {detail}"
    if not error <= _TOLERANCE:
        raise CheckError(detail)
    return detail


def run(harness: Harness) -> None:
    with ThreadPoolExecutor() as pool:
        for name in ("qwen3-5", "qwen3-5-moe"):
            for split in (ONE_RANK, TENSOR_PARALLEL):
                title = f"speculation: head of {name} on {split.ranks}"
                pool.submit(harness.check, title, _compare, harness, name, split)
