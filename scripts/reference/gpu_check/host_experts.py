"""Experts in host memory change no bit, and are read at the link's rate."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from reference import processes
from reference.files import write_json
from reference.gpu_check import caching_launch
from reference.gpu_check.caching_launch import ONE_RANK, Split
from reference.gpu_check.harness import CheckError, Harness, compare_outcomes
from reference.gpu_check.recent_speed import GPT_OSS_120B
from reference.gpu_check.speed import against_target
from reference.processes import Command, Process
from reference.quantized.runs import answer
from reference.shapes import Json
from reference.tasks import FILTERS, task, text_of, write_tasks

# Row factors, column orders, and a gate with another order than its `up`.
_CHECKPOINTS = ("modelopt", "gptq-desc-act")
_TENSOR_PARALLEL, _STAGES = Split(2, "tensor_parallel"), Split(2, "device_map")
_FREE = 44 << 30
_LEAST_SHARE_OF_LINK = 0.7
# With more hits, the random model's routing would hardly vary.
_MOST_HITS = 0.85

_SMALL = GPT_OSS_120B | {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_local_experts": 40,
}


def _most_on_host(harness: Harness) -> Command:
    """CPU ranks have no such thing, so a rehearsal compares a run with itself."""
    return ["--host-experts", "0.75"] if harness.device == "cuda" else []


def _require_host(harness: Harness, reason: str) -> None:
    if harness.device == "cuda" and "are in host memory" not in reason:
        raise CheckError(f"no expert is in host memory: {reason}")


def _batch(harness: Harness, model: Path, dtype: str) -> list[Path]:
    """The long prompts take several chunks, and together the rows choose every expert."""
    tasks = {
        f"{length}": task(model, dtype, text_of(length), seed, max_new_tokens=24, **FILTERS)
        for seed, length in enumerate([400, 1, 5, 150, *range(10, 100, 15)])
    }
    return write_tasks(harness.scratch / "host-experts" / dtype, tasks)


def _run_tasks(
    harness: Harness, name: str, tasks: list[Path], split: Split, options: Command
) -> list[Json]:
    options = [*options, "--chunk-tokens", 128]
    return caching_launch.launch(harness, f"host-{name}", tasks, split, options).outcomes


def _same_tasks(
    harness: Harness, name: str, tasks: list[Path], split: Split, on_card: Future[list[Json]]
) -> str:
    outcomes = _run_tasks(harness, name, tasks, split, _most_on_host(harness))
    return compare_outcomes(outcomes, on_card.result())


def _same_after_kill(harness: Harness, tasks: list[Path], on_card: Future[list[Json]]) -> str:
    observed = caching_launch.launch_and_kill(
        harness, "host-kill", tasks, _TENSOR_PARALLEL, _most_on_host(harness), range(4, 24)
    )
    return compare_outcomes(observed.outcomes, on_card.result())


def _same_answer(harness: Harness, name: str, model: Path, ranks: int, options: Command) -> str:
    product = harness.product.with_options("--prompt", text_of(100), "--max-new-tokens", 40)
    product = product.with_options("--step-timeout", 120)
    log = harness.logs / f"host-experts-{name}"
    on_card = answer(product, model, 1, Path(f"{log}-card"), harness.timeout).report
    product = product.with_options(*_most_on_host(harness), *options)
    on_host = answer(product, model, ranks, log, harness.timeout).report
    _require_host(harness, on_host["reason"])
    if "--draft" in options and not on_host["drafted_tokens"]:
        raise CheckError("nothing was drafted")
    return _one_digest(on_card, on_host)


def _one_digest(on_card: Json, on_host: Json) -> str:
    digests = [str(report["logits_sha256"][:12]) for report in (on_card, on_host)]
    if on_card["logits_sha256"] != on_host["logits_sha256"]:
        raise CheckError(f"the digests are {digests}")
    return digests[0]


def _bench(harness: Harness, name: str, config: Json, options: Command) -> Json:
    model = harness.scratch / "host-experts" / name
    write_json(model / "config.json", config)
    arguments: list[str | int | Path] = ["bench", "decode", "--model", model, "--json", "--digest"]
    arguments += ["--dtype", "bfloat16", "--numerics", "invariant", "--runs", 1, *options]
    process = harness.product.start(arguments, harness.logs / f"host-experts-{name}")
    processes.wait([process], harness.timeout)
    figures: Json = json.loads(process.stdout())
    harness.figures.setdefault("host-experts", {})[name] = figures
    return figures


def _same_after_swaps(harness: Harness, name: str, config: Json) -> str:
    """The digest comes last, from a table that many passes have changed."""
    options: Command = ["--prompt-tokens", 100, "--new-tokens", 200, "--context", 512]
    on_card = _bench(harness, f"{name}-card", config, options)
    on_host = _bench(harness, name, config, [*options, *_most_on_host(harness)])
    if harness.device == "cuda":
        reads = on_host["host_reads"]
        # A quarter are on the card, so many more hits show swaps before the timed run.
        if reads["hit_rate"] == 1 or not (reads["swap_rate"] or reads["hit_rate"] > 0.4):
            raise CheckError(f"experts were not both staged and swapped: {reads}")
    return _one_digest(on_card, on_host)


def _check_tiny(harness: Harness, pool: ThreadPoolExecutor) -> None:
    def check(name: str, body: Callable[..., str], *arguments: object) -> None:
        pool.submit(harness.check, f"host-experts: {name}", body, *arguments)

    dense = {key: value for key, value in _SMALL.items() if key != "quantization_config"}
    # Experts of this size are no whole number of 16-byte words.
    odd = dense | {"hidden_size": 250, "intermediate_size": 33}
    for name, config in {"mxfp4": _SMALL, "dense": dense, "odd": odd}.items():
        check(f"{name}, after swaps", _same_after_swaps, harness, name, config)

    models = harness.models.quantized(_CHECKPOINTS)
    plain = models / "plain"
    for name in _CHECKPOINTS:
        check(f"{name}, 2 ranks", _same_answer, harness, name, models / name, 2, [])
    drafts = ["--draft", plain, "--speculate", 3]
    check("drafts", _same_answer, harness, "drafts", plain, 1, drafts)
    for dtype, splits in {"bfloat16": [ONE_RANK, _STAGES], "float32": [ONE_RANK]}.items():
        tasks = _batch(harness, plain, dtype)
        on_card = pool.submit(_run_tasks, harness, f"{dtype}-card", tasks, ONE_RANK, [])
        for split in splits:
            name = f"{dtype}-{split.ranks}"
            check(f"a batch, {name}", _same_tasks, harness, name, tasks, split, on_card)
        if dtype == "bfloat16":
            check("a batch on 2 ranks, with a kill", _same_after_kill, harness, tasks, on_card)


def _large(harness: Harness, name: str) -> Json:
    if harness.device == "cpu":
        return _bench(harness, name, _SMALL, ["--prompt-tokens", 16, "--new-tokens", 8])
    options: Command = ["--prompt-tokens", 4096, "--new-tokens", 400, "--context", 32_768]
    return _bench(harness, name, GPT_OSS_120B, options)


def _check_large(harness: Harness, whole: Future[Json]) -> str:
    on_card = whole.result()
    if harness.device == "cpu":
        return against_target(harness, True, _one_digest(on_card, _large(harness, "cut")))
    command = processes.module("reference.gpu_check.ballast", _FREE)
    ballast = Process(command, harness.logs / "host-experts-ballast")
    try:
        ballast.wait_until(ballast.stdout, harness.timeout, "never filled the card")
        cut = _large(harness, "cut")
    finally:
        ballast.kill()
    reads = cut["host_reads"]
    rate, link = reads["bytes_per_s"], reads["link_bytes_per_s"]
    detail = (
        f"{_one_digest(on_card, cut)}; {cut['decode_tokens_per_s']:.1f} tokens/s, "
        f"{reads['share_of_limit']:.0%} of the link's limit; {reads['bytes_per_token'] >> 20} MiB "
        f"a token at {reads['hit_rate']:.0%} hits, read at {rate / 1e9:.1f} of {link / 1e9:.1f} "
        f"GB/s; prefill {cut['prompt_tokens'] / cut['prefill_ms'] * 1e3:.0f} tokens/s"
    )
    is_met = rate >= _LEAST_SHARE_OF_LINK * link and reads["hit_rate"] <= _MOST_HITS
    return against_target(harness, is_met, detail)


def run(harness: Harness) -> None:
    whole = None
    with ThreadPoolExecutor(32 if harness.device == "cuda" else 1) as pool:
        if harness.wants("large"):
            # Only its digest counts, so it need not have the card to itself.
            whole = pool.submit(_large, harness, "whole")
        if harness.wants("tiny"):
            _check_tiny(harness, pool)
    if whole:
        harness.check("host-experts: gpt-oss-120b in 44 GiB", _check_large, harness, whole)
