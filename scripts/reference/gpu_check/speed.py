"""Decode speed on the full shape, beside transformers on the same card."""

import json

from reference import processes
from reference.files import write_json
from reference.gpu_check.harness import CheckError, Harness
from reference.shapes import SHAPES, Json

# How many times faster than each peer the product must decode.
_TARGETS = {"stock": 8.0, "compiled": 1.0}
# A stock run takes over ten seconds, a compiled one about one.
_RUNS = {"stock": 1, "compiled": 3}


def _describe(figures: Json) -> str:
    return f"{figures['decode_tokens_per_s']:.1f} tokens/s, prefill {figures['prefill_ms']:.0f} ms"


def run(harness: Harness) -> None:
    model = harness.scratch / "speed"
    write_json(model / "config.json", SHAPES[harness.shape].config)
    prompt_tokens, new_tokens = (512, 128) if harness.device == "cuda" else (32, 16)
    workload = ["--model", str(model), "--dtype", "bfloat16"]
    workload += ["--prompt-tokens", str(prompt_tokens), "--new-tokens", str(new_tokens)]
    measured: Json = {}
    harness.figures["speed"] = measured

    def product() -> str:
        arguments = ["bench", "decode", *workload, "--json"]
        process = harness.product.start(arguments, harness.logs / "speed-product")
        processes.wait([process], harness.timeout)
        figures = measured["product"] = json.loads(process.stdout())
        floor = f"{figures['share_of_floor']:.0%} of the floor, {figures['floor_tokens_per_s']:.0f}"
        return f"{_describe(figures)}, {floor}"

    def against(peer: str) -> str:
        options = ["--device", harness.device, "--runs", str(_RUNS[peer])]
        command = processes.module("peers", peer, *workload, *options)
        output = processes.run(command, harness.logs / f"speed-{peer}", 2 * harness.timeout)
        figures = measured[peer] = json.loads(output.splitlines()[-1])
        if "product" not in measured:
            raise CheckError(f"nothing to compare with its {_describe(figures)}")
        ratio = measured["product"]["decode_tokens_per_s"] / figures["decode_tokens_per_s"]
        detail = f"{ratio:.2f}x its {_describe(figures)}"
        if ratio < _TARGETS[peer]:
            raise CheckError(detail)
        return detail

    harness.check("speed: bench decode", product)
    for peer, target in _TARGETS.items():
        harness.check(f"speed: over {target:.0f}x {peer} transformers", against, peer)
