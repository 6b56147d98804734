"""What speculation costs and gains, each against its target."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from statistics import median

from reference import processes
from reference.files import write_json
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.large_shapes import CONFIGS
from reference.gpu_check.server import Server, serve
from reference.gpu_check.speed import against_target
from reference.processes import Command
from reference.shapes import SHAPES, Json
from reference.speculation import timing

_SMOLLM2 = "CRYNUX_TESTS_SMOLLM2"
_8B, _27B = "8b", "27b"
_PASS_COST, _SCRIPTED_GAIN, _LEAST_SHARE, _EDITING_GAIN = 1.2, 2, 0.97, 2.5
_LONG_PROMPT, _CLIENTS, _ROUNDS = 30_000, 64, 3


def _model(harness: Harness, name: str) -> Command:
    folder, config = harness.scratch / "speculation" / name, SHAPES[harness.models.shape].config
    if name == _27B:
        config = CONFIGS["qwen3.5-27b"][harness.device]
    write_json(folder / "config.json", config)
    precision = ["--quantize", "int4"] if name == _27B else []
    return ["--model", folder, "--dtype", "bfloat16", "--numerics", "invariant", *precision]


def _bench(harness: Harness, part: str, model: str, options: Command, lengths: Command) -> Json:
    if harness.device == "cpu":
        lengths = ["--prompt-tokens", 16, "--new-tokens", 48]
    arguments = ["bench", "decode", "--json", "--ranks", 1, *_model(harness, model)]
    process = harness.product.start(
        [*arguments, *options, *lengths], harness.logs / f"speculation-{part}"
    )
    processes.wait([process], harness.timeout)
    report: Json = json.loads(process.stdout())
    harness.figures.setdefault("speculation", {})[part] = report
    return report | dict(report["speculation"])


def _pass(harness: Harness, part: str, model: str, positions: int, prompt: int) -> str:
    """No draft is right, so that all passes but the last few have their full length."""
    options: Command = ["--speculate", positions - 1, "--scripted-drafts", 0]
    lengths: Command = ["--prompt-tokens", prompt, "--runs", 1 if prompt == _LONG_PROMPT else 2]
    figures = _bench(harness, part, model, options, [*lengths, "--context", prompt + 512])
    cost = figures["pass_ms"] / figures["plain_step_ms"]
    detail = "{pass_ms:.2f} ms against a plain step's {plain_step_ms:.2f}".format_map(figures)
    has_target = positions == 8 and prompt != _LONG_PROMPT
    return against_target(harness, cost <= _PASS_COST or not has_target, f"{cost:.3f}x: {detail}")


def _auto(harness: Harness, part: str, model: str, options: Command, gain: float) -> str:
    lengths: Command = ["--new-tokens", 384, "--runs", 2]
    figures = _bench(harness, part, model, ["--speculate", "auto", *options], lengths)
    detail = (
        "{speed_up:.3f}x: {decode_tokens_per_s:.1f} tokens/s against {plain_tokens_per_s:.1f}, "
        "with a bandwidth limit of {floor_tokens_per_s:.0f}; {accepted_tokens} of {drafted_tokens} "
        "drafts accepted, with the source {source}"
    ).format_map(figures)
    return against_target(harness, figures["speed_up"] >= gain, detail)


def _tokens_per_s(harness: Harness, server: Server) -> float:
    prompt, answer = (512, 256) if harness.device == "cuda" else (48, 8)
    url = f"{server.connection.host}:{server.connection.port}"
    command: Command = [harness.product.binaries / "crynux-launch", "bench", "serve", "--json"]
    command = [*command, "--url", url, "--clients", _CLIENTS, "--chats", _CLIENTS]
    # Greedy decoding of random weights soon repeats itself, which look-up would gain from.
    command = [*command, "--prompt-tokens", prompt, "--new-tokens", answer, "--temperature", 1]
    output = processes.run(command, harness.logs / "speculation-clients", harness.timeout)
    return float(json.loads(output)["output_tokens_per_s"])


def _clients(harness: Harness) -> str:
    options: Command = ["--model", harness.models.whole(), "--ranks", 1, "--context", 4096]
    # Both servers must fit the card.
    options = [*options, "--cache-tokens", _CLIENTS * 1024]
    with (
        serve(harness, "speculation-clients-off", [*options, "--speculate", "off"]) as plain,
        serve(harness, "speculation-clients-default", options) as default,
    ):
        _, *rounds = (
            [_tokens_per_s(harness, server) for server in (plain, default)]
            for _ in range(1 + _ROUNDS)
        )
        counts = default.drafts()
    harness.figures.setdefault("speculation", {})["clients"] = {"rounds": rounds, **counts}
    off, own = (median(rates) for rates in zip(*rounds, strict=True))
    detail = f"{own / off:.1%}: {own:.0f} tokens/s against {off:.0f}; "
    detail += "{accepted_tokens} of {drafted_tokens} drafts accepted".format_map(counts)
    return against_target(harness, own / off >= _LEAST_SHARE, detail)


def _editing(harness: Harness) -> str:
    if _SMOLLM2 not in os.environ:
        raise CheckError(f"{_SMOLLM2} must name a folder with SmolLM2-135M-Instruct")
    options: Command = ["--model", Path(os.environ[_SMOLLM2]).resolve()]
    with timing.servers(harness, "speculation-editing", options, []) as servers:
        rounds = 7 if harness.device == "cuda" else 1
        cases = {name: servers.compare(it, rounds) for name, it in timing.editing().items()}
    harness.figures.setdefault("speculation", {})["editing"] = cases
    is_met = all(figures["speed_up"] >= _EDITING_GAIN for figures in cases.values())
    detail = ". ".join(f"{name}: {timing.summary(figures)}" for name, figures in cases.items())
    return against_target(harness, is_met, detail)


def run(harness: Harness) -> None:
    def bench(part: str, body: Callable[..., str], *arguments: object) -> None:
        if harness.wants("speed") or harness.wants(part):
            harness.check(f"speculation: speed, {part}", body, harness, part, *arguments)

    for model in (_8B, _27B):
        for positions in (8, 16):
            bench(f"{model}-pass-{positions}", _pass, model, positions, 512)
            bench(f"{model}-long-pass-{positions}", _pass, model, positions, _LONG_PROMPT)
        bench(f"{model}-scripted-70", _auto, model, ["--scripted-drafts", "0.7"], _SCRIPTED_GAIN)
        bench(f"{model}-never-right", _auto, model, ["--scripted-drafts", 0], _LEAST_SHARE)
    if harness.wants("clients"):
        harness.check(f"speculation: {_CLIENTS} clients at {_LEAST_SHARE:.0%}", _clients, harness)
    if harness.wants("editing"):
        harness.check(f"speculation: editing at {_EDITING_GAIN}x", _editing, harness)
