"""One card's decode, and one rank's shard against peers that answer at once, with their targets."""

import json

from reference import processes
from reference.files import write_json
from reference.gpu_check.harness import Harness
from reference.gpu_check.large_shapes import CONFIGS
from reference.gpu_check.speed import against_target, rate_of
from reference.shapes import QWEN3_8B, SHAPES, Json

_8B, _32B, _EXPERTS = "qwen3-8b", "qwen3-32b", "qwen3-30b-a3b"
_32B_SIZES = {
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
}
# By model: one card's share of the bandwidth limit, and each shard's efficiency and tokens/s.
_TARGETS: dict[str, tuple[float, dict[int, tuple[float, float]]]] = {
    _8B: (0.85, {2: (0, 330), 4: (0, 0), 8: (0, 0)}),
    _32B: (0, {2: (0.85, 0), 4: (0.7, 0), 8: (0, 0)}),
    _EXPERTS: (0.6, {2: (0, 0)}),
}


def _config(name: str, device: str) -> Json:
    if name == _EXPERTS:
        return CONFIGS[name][device]
    if device == "cpu":
        return SHAPES["qwen3"].config
    return SHAPES[QWEN3_8B].config | (_32B_SIZES if name == _32B else {})


def _bench(harness: Harness, name: str, ranks: int) -> Json:
    model = harness.scratch / "shards" / name
    write_json(model / "config.json", _config(name, harness.device))
    arguments = ["bench", "decode", "--model", str(model), "--dtype", "bfloat16", "--json"]
    arguments += ["--numerics", "invariant", *(["--shard-of", str(ranks)] if ranks > 1 else [])]
    if harness.device == "cpu":
        arguments += ["--prompt-tokens", "16", "--new-tokens", "8"]
    process = harness.product.start(arguments, harness.logs / f"shards-{name}-{ranks}")
    processes.wait([process], harness.timeout)
    figures: Json = json.loads(process.stdout())
    harness.figures.setdefault("shards", {}).setdefault(name, {})[ranks] = figures
    return figures


def _whole(harness: Harness, name: str, share: float) -> str:
    figures = _bench(harness, name, 1)
    detail = f"{rate_of(figures)}, prefill {figures['prefill_ms']:.1f} ms"
    return against_target(harness, figures["share_of_floor"] >= share, detail)


def _shard(harness: Harness, name: str, ranks: int, efficiency: float, speed: float) -> str:
    figures, whole = _bench(harness, name, ranks), harness.figures["shards"][name][1]
    rate = figures["decode_tokens_per_s"]
    reached = rate / ranks / whole["decode_tokens_per_s"]
    detail = f"{rate_of(figures)}, efficiency {reached:.1%}, prefill {figures['prefill_ms']:.1f} ms"
    return against_target(harness, reached >= efficiency and rate >= speed, detail)


def run(harness: Harness) -> None:
    for name, (share, shards) in _TARGETS.items():
        if not harness.wants(name):
            continue
        harness.check(f"shards: {name}, whole", _whole, harness, name, share)
        for ranks, targets in shards.items():
            title = f"shards: {name}, one rank's shard of {ranks}"
            harness.check(title, _shard, harness, name, ranks, *targets)
