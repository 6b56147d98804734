"""gpt-oss, Gemma 4, Qwen3-Next, Qwen3-VL-MoE, GLM-4.5 and Mistral 3 under both numerics.

Each process costs its start, so one takes several models.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from reference.files import read_json, write_json
from reference.gpu_check.caching_tasks import PAGE, Tasks
from reference.gpu_check.harness import CheckError, Harness, Outcomes, compare_outcomes
from reference.gpu_check.models import endless
from reference.gpu_check.speculation.launch import GROUPS_AT_ONCE, accepted_and_rejected
from reference.processes import Command
from reference.shapes import Json
from reference.tasks import task, write_tasks

_SHARES = {"cuda": 3, "cpu": 1}
_LETTERS, _VOCAB = list(b"abc"), 320
_COLD: Command = ["--no-prefix-cache", "--chunk-tokens", 4096, "--speculate", "off"]
_CACHED: Command = ["--chunk-tokens", PAGE, "--speculate", 3]


def _of(name: str, outcomes: Outcomes) -> list[Json]:
    return [it for it in outcomes.result() if Path(it["task"]).parent.name == name]


def _compare(name: str, actual: Outcomes, expected: Outcomes) -> str:
    return compare_outcomes(_of(name, actual), _of(name, expected))


def _compare_cached(name: str, actual: Outcomes, cold: Outcomes) -> str:
    equal, (*shared, drafted) = _compare(name, actual, cold), _of(name, actual)
    hits = [outcome["cached_tokens"] for outcome in shared]
    if hits != [0, 3 * PAGE, 4 * PAGE]:
        raise CheckError(f"hits of {hits}")
    return f"{equal}; hits of {hits}; {accepted_and_rejected(drafted)}"


def _invariant_tasks(harness: Harness, model: Path) -> list[Path]:
    """Three tasks share a prefix. The model writes only three letters, so look-up often helps."""
    folder = harness.scratch / "recent-invariant" / model.name
    copy = endless(model, folder / "model")
    others = [token for token in range(_VOCAB) if token not in _LETTERS]
    write_json(copy / "generation_config.json", {"suppress_tokens": others})
    prompt = "aaabacbbbabccccbcaab" * 3
    drafted = task(copy, "bfloat16", prompt, 1, max_new_tokens=32, do_sample=True, temperature=2.0)
    return [*Tasks(copy, folder).shared_text(), *write_tasks(folder, {"drafted": drafted})]


class _Share:
    """Some of the models. Its runs on one rank start at once."""

    def __init__(self, harness: Harness, folder: Path, names: list[str]) -> None:
        self._harness, self._names, self._label = harness, names, f"recent-{names[0]}"
        self._whole, self._sharded = (
            [Path(it) for it in tasks if Path(it).parent.name in names]
            for tasks in read_json(folder / "tasks.json")
        )
        models = [folder / "models" / name for name in names]
        self._invariant = [it for model in models for it in _invariant_tasks(harness, model)]
        self._expected = harness.transformers(f"{self._label}-1", self._whole, 1)
        self._actual = harness.start_launch(f"{self._label}-1", self._whole, 1, "device_map")
        self._cold = self._run_invariant("cold", 1, _COLD)

    def on_one_rank(self) -> None:
        self._check("1 rank = transformers", _compare, self._actual, self._expected)
        self.cached(1)

    def as_stages(self) -> None:
        tasks = self._to_split(self._whole)
        actual = self._harness.start_launch(f"{self._label}-stages", tasks, 2, "device_map")
        self._check("2 stages = transformers", _compare, actual, self._expected)

    def tensor_parallel(self) -> None:
        if tasks := self._to_split(self._sharded):
            actual = self._harness.start_launch(f"{self._label}-2", tasks, 2, "tensor_parallel")
            expected = self._harness.transformers(f"{self._label}-2", tasks, 2)
            names = list(dict.fromkeys(it.parent.name for it in tasks))
            self._check("tensor parallel = transformers", _compare, actual, expected, names)

    def cached(self, ranks: int) -> None:
        title = f"invariant on {ranks}, cached, chunked and with drafts = cold on 1"
        actual = self._run_invariant(f"cached-{ranks}", ranks, _CACHED)
        self._check(title, _compare_cached, actual, self._cold)

    def _to_split(self, tasks: list[Path]) -> list[Path]:
        """Ranks that share a card take milliseconds for each collective, so they get one dtype."""
        return [it for it in tasks if self._harness.device == "cpu" or "bfloat16" in it.name]

    def _run_invariant(self, label: str, ranks: int, options: Command) -> Outcomes:
        mode = "tensor_parallel" if ranks > 1 else "device_map"
        return self._harness.start_launch(
            f"{self._label}-{label}", self._invariant, ranks, mode, "invariant", options
        )

    def _check(
        self,
        title: str,
        compare: Callable[[str, Outcomes, Outcomes], str],
        actual: Outcomes,
        expected: Outcomes,
        names: list[str] | None = None,
    ) -> None:
        for name in names or self._names:
            self._harness.check(f"recent: {name}, {title}", compare, name, actual, expected)


def run(harness: Harness) -> None:
    folder, count = harness.models.with_tasks("recent"), _SHARES[harness.device]
    names = sorted(it.name for it in (folder / "models").iterdir() if harness.wants(it.name))
    shares = [_Share(harness, folder, names[at::count]) for at in range(min(count, len(names)))]
    # Every rank that waits for a peer takes turns on the card from the others, so these come last.
    splits = [_Share.tensor_parallel, _Share.as_stages]
    splits += [partial(_Share.cached, ranks=ranks) for ranks in (2, 3)]
    with ThreadPoolExecutor(GROUPS_AT_ONCE if harness.device == "cuda" else 1) as pool:
        checks = [pool.submit(step, it) for step in (_Share.on_one_rank, *splits) for it in shares]
    for check in checks:
        check.result()
