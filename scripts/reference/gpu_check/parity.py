"""A few layers of a real shape, in every mode, bit for bit."""

import json
from pathlib import Path

from reference.beams.cases import write_real_shape_beam_tasks
from reference.files import read_json
from reference.gpu_check.harness import CheckError, Harness, Outcomes, same_outcomes
from reference.gpu_check.server import on_ranks, serve
from reference.tasks import text_of, write_real_shape_tasks


def _task_between_chats(harness: Harness, model: Path, ranks: int, expected: Outcomes) -> str:
    """The server changes numerics twice, and with several ranks NCCL's settings too."""
    completion = {"prompt": text_of(40), "max_tokens": 6, "seed": 1, "logprobs": 2}
    options = ["--model", model, "--context", 1024, *on_ranks(harness, ranks)]
    with serve(harness, f"parity-serve-{ranks}", options) as server:
        before = json.load(server.post("/v1/completions", completion))
        greedy = expected.result()[0]
        result = server.post("/v1/tasks", read_json(Path(greedy["task"]))).read().decode()
        after = json.load(server.post("/v1/completions", completion))
    if result != greedy["result"]:
        raise CheckError(f"the task gave {result}, and not {greedy['result']}")
    if after["choices"] != before["choices"]:
        raise CheckError("a completion gave different results after the task")
    return "transformers' result, and the same completion before and after"


def run(harness: Harness) -> None:
    folder, model = harness.scratch / "parity", harness.models.real()
    tasks = write_real_shape_tasks(folder, model)
    # Long enough that the cache is reordered in several parts.
    tasks += write_real_shape_beam_tasks(folder, model, text_of(800))

    one_rank = harness.start_launch("parity-1", tasks, 1, "device_map")
    pairs = {
        "1 rank = transformers": (one_rank, harness.transformers("parity-1", tasks, 1)),
        "2-stage device map = 1 rank": (
            harness.start_launch("parity-stages", tasks, 2, "device_map"),
            one_rank,
        ),
    }
    # Two ranks cannot show a wrong order of summing.
    for ranks in (2, 4):
        pairs[f"{ranks}-rank tensor parallel = transformers"] = (
            harness.start_launch(f"parity-{ranks}", tasks, ranks, "tensor_parallel"),
            harness.transformers(f"parity-{ranks}", tasks, ranks),
        )
    for name, pair in pairs.items():
        harness.check(f"parity: {name}", same_outcomes, *pair)
    for ranks, name in ((1, "1 rank"), (4, "4-rank tensor parallel")):
        expected = pairs[f"{name} = transformers"][1]
        harness.check(
            f"parity: /v1/tasks, {name}", _task_between_chats, harness, model, ranks, expected
        )
