"""Tokens are chosen where each stock release chooses them: 3.5.0 on the host, 3.8.0 on the card."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reference import processes
from reference.gpu_check.harness import CheckError, Harness, Outcomes, same_outcomes
from reference.gpu_check.models import endless
from reference.gpu_check.server import on_ranks, serve
from reference.rank_memory import children_of
from reference.releases import V3_5, V3_8, Release
from reference.shapes import Json
from reference.tasks import FILTERS, HEARTBEAT, QWEN_DEFAULTS, task, text_of, write_tasks
from reference.vision.tasks import image

_SETTINGS: dict[str, Json] = {
    "penalised": HEARTBEAT,
    "sampled": QWEN_DEFAULTS,
    "sampled-rows": {**FILTERS, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.1},
    "sampled-beams": {"num_beams": 3, "num_return_sequences": 2, **QWEN_DEFAULTS},
}


def with_image(text_task: Json) -> Json:
    text = {"type": "text", "text": text_task["messages"][0]["content"]}
    return text_task | {"messages": [{"role": "user", "content": [image(190, 130), text]}]}


def _tasks(label: str, model: Path) -> dict[str, Json]:
    return {
        f"{label}-{name}": task(model, "bfloat16", text_of(280), 7, max_new_tokens=12, **settings)
        for name, settings in _SETTINGS.items()
    }


def _start(
    harness: Harness, release: Release, ranks: int, tasks: dict[str, Json]
) -> tuple[Outcomes, Outcomes]:
    name = f"sampling-{release.version}-{ranks}"
    files = write_tasks(harness.scratch / name, {key: release.task(tasks[key]) for key in tasks})
    mode = "tensor_parallel" if ranks > 1 else "device_map"
    return harness.start_launch(name, files, ranks, mode), harness.transformers(name, files, ranks)


def _can_fail(harness: Harness, on_card: Outcomes, on_host: Outcomes) -> str:
    """Our answers under 3.8.0 must not pass for transformers' under 3.5.0."""
    ours, theirs = (
        {Path(outcome["task"]).stem: outcome["result"] for outcome in outcomes.result()}
        for outcomes in (on_card, on_host)
    )
    names = ["close-call", "text-sampled", "text-sampled-rows", "text-sampled-beams"]
    alike = [name for name in names if ours[name] == theirs[name]]
    if harness.device == "cpu":
        return f"{len(alike)} of {len(names)} tasks are alike (a rehearsal, with one device)"
    if alike:
        raise CheckError(f"the card and the host agree on {', '.join(alike)}")
    return f"{', '.join(names)} all differ"


def _check_kill(harness: Harness) -> str:
    """The survivor is then waiting for logits that a collective will never deliver."""
    model = endless(harness.models.tiny("qwen3"), harness.scratch / "sampling-kill")
    new_tokens = 60 if harness.device == "cuda" else 400
    request = task(
        model, "bfloat16", "Name a river.", 7, max_new_tokens=new_tokens, **QWEN_DEFAULTS
    )
    options = ["--model", model, "--numerics", "reference", *on_ranks(harness, 2)]
    with serve(harness, "sampling-kill", options) as server, ThreadPoolExecutor() as pool:

        def answer() -> bytes:
            return server.post("/v1/tasks", request).read()

        answer()
        started, quiet = time.monotonic(), answer()
        seconds = time.monotonic() - started
        survivor, victim = sorted(children_of(server.process.child.pid))
        disturbed = pool.submit(answer)
        time.sleep(seconds / 3)
        if disturbed.done():
            raise CheckError("the task ended before the kill")
        os.kill(victim, signal.SIGKILL)
        if disturbed.result() != quiet:
            raise CheckError("different results after the kill")
        if survivor not in children_of(server.process.child.pid):
            raise CheckError("the survivor was replaced")
    return "same bytes, same survivor"


def _check_bits(harness: Harness) -> None:
    folder = harness.scratch / "sampling"
    maker = ["reference.gpu_check.sampling_models", str(folder), "--device", harness.device]
    with ThreadPoolExecutor() as pool:
        real, tied = pool.submit(harness.models.real), pool.submit(harness.models.tied)
        processes.run(processes.module(*maker), harness.logs / "models-sampling", harness.timeout)

    images = {name: with_image(it) for name, it in _tasks("image", folder / "seeing").items()}
    close_call = task(folder / "close-call", "bfloat16", "Name a river.", max_new_tokens=2)
    texts = {**_tasks("text", real.result()), "close-call": close_call}
    # With several rows, Qwen3.5's images are a known difference under 3.8.0.
    one_row = {name: images[name] for name in ("image-penalised", "image-sampled")}
    pairs = {
        (V3_5, 1): _start(harness, V3_5, 1, images),
        (V3_8, 1): _start(harness, V3_8, 1, one_row),
        (V3_5, 2): _start(harness, V3_5, 2, texts | images),
        (V3_8, 2): _start(harness, V3_8, 2, texts | one_row | _tasks("tied", tied.result())),
    }
    for (release, ranks), pair in pairs.items():
        label = f"{release.version} on {ranks} = transformers {release.transformers}"
        harness.check(f"sampling: {label}", same_outcomes, *pair)
    on_card, on_host = pairs[V3_8, 2][0], pairs[V3_5, 2][1]
    harness.check("sampling: the card is not the host", _can_fail, harness, on_card, on_host)


def run(harness: Harness) -> None:
    with ThreadPoolExecutor() as pool:
        pool.submit(harness.check, "sampling: a kill while on the host", _check_kill, harness)
        _check_bits(harness)
