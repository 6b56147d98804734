"""No digest depends on chunks, a cache hit, an eviction, a preemption or a kill."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from reference.files import read_json, write_json
from reference.gpu_check.caching_launch import (
    ONE_RANK,
    STAGES,
    TENSOR_PARALLEL,
    Observed,
    Split,
    launch,
    launch_and_kill,
)
from reference.gpu_check.caching_tasks import (
    BRIEF_ANSWER,
    LONG_ANSWER,
    PAGE,
    PICTURE_START,
    SMALL_CACHE,
    SMALLEST_CACHE,
    Tasks,
    picture_end,
)
from reference.gpu_check.harness import CheckError, Harness, compare_outcomes
from reference.gpu_check.models import endless
from reference.modern.shapes import MODERN
from reference.processes import Command
from reference.shapes import REAL_HEADS, TINY, Json
from reference.towers.models import MODELS as TOWERS
from reference.vision.models import MODELS as VISION

# Every layer of these has a sliding window, so a row never holds more than three pages.
_ALL_WINDOWS = ("mistral", "modern-phi3")
# Ranks that share a card are slow at collectives, so several run only one model of each family.
_ONE_RANK_ONLY = ("llama-", "modern-phi3-long")
# This one, which has two pools of pages, is also interrupted in a device map.
_DEVICE_MAP_MODEL = "modern-gemma3"
_GROUPS_AT_ONCE = 3
_WIDE_BATCH_MODEL = "qwen3"
_NO_CACHE: Command = ["--no-prefix-cache", "--chunk-tokens", 4096]


def _require(condition: bool, failure: str) -> None:
    if not condition:
        raise CheckError(failure)


def _cache_of(tokens: int, chunk: int = 3 * PAGE) -> Command:
    return ["--context", tokens, "--cache-tokens", tokens, "--chunk-tokens", chunk]


@dataclass
class _Checks:
    """One model's checks. Each compares with the outcomes of `run_cold`."""

    harness: Harness
    name: str
    tasks: Tasks
    cold: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._has_pictures = self.name.startswith("vision-")
        tasks = self.tasks
        self._shared = tasks.shared_picture() if self._has_pictures else tasks.shared_text()
        # A window needs only a prefix's last page, which is evicted last.
        self._eviction = tasks.eviction(8 if self.name in _ALL_WINDOWS else 6)
        self._preemption = tasks.preemption()
        self._brief, self._long = tasks.brief_preemption(), tasks.long_answers()

    def run_cold(self) -> str:
        tasks = [*self._shared, *self._eviction, *self._preemption, *self._brief, *self._long]
        observed = launch(self.harness, f"{self.name}-cold", tasks, ONE_RANK, _NO_CACHE)
        _require(not any(observed.hits), f"hits of {observed.hits} without a prefix cache")
        _require(not observed.preempted, "a task was preempted")
        generated = observed.outcomes[-1]["completion_tokens"]
        _require(generated == LONG_ANSWER, f"a long answer ended after {generated} tokens")
        self.cold = observed.outcomes
        return f"{len(tasks)} tasks"

    def cached(self, split: Split, chunk: int) -> str:
        name, options = f"{self.name}-{split.ranks}-{chunk}", ["--chunk-tokens", str(chunk)]
        observed = launch(self.harness, name, self._shared, split, options)
        return f"{self._compare(observed)}; {self._check_hits(observed)}"

    def killed(self) -> str:
        name, tasks = f"{self.name}-kill", [*self._shared, *self._long]
        # The short tasks have a few decode steps before the long ones start.
        steps = range(PAGE + 20, LONG_ANSWER - 2)
        options: Command = ["--chunk-tokens", 3 * PAGE]
        observed = launch_and_kill(self.harness, name, tasks, ONE_RANK, options, steps)
        kill = f"killed after {observed.decode_steps} decode steps"
        return f"{self._compare(observed)}; {self._check_hits(observed)}; {kill}"

    def evicted(self, split: Split) -> str:
        name = f"{self.name}-{split.ranks}-eviction"
        options = _cache_of(SMALL_CACHE, chunk=SMALL_CACHE)
        observed = launch(self.harness, name, self._eviction, split, options)
        equal, hit = self._compare(observed), observed.hits[-1]
        _require(hit < 4 * PAGE, "nothing was evicted")
        return f"{equal}; {hit} of {4 * PAGE} tokens were left"

    def preempted(self) -> str:
        name, has_only_windows = f"{self.name}-preemption", self.name in _ALL_WINDOWS
        tasks = [*self._long[:1] * has_only_windows, *self._preemption]
        observed = launch(self.harness, name, tasks, ONE_RANK, _cache_of(SMALL_CACHE))
        equal, count = self._compare(observed), observed.preempted
        _require(count >= (1 if has_only_windows else 2), f"only {count} tasks were preempted")
        released = "; 16 pages of rows ran in a pool of 8" * has_only_windows
        return f"{equal}; {count} preempted{released}"

    def killed_and_preempted(self, split: Split) -> str:
        name, steps = f"{self.name}-{split.mode}-kill", range(8, BRIEF_ANSWER - 2)
        tasks, options = self._brief, _cache_of(SMALLEST_CACHE)
        if self.name in _ALL_WINDOWS:
            # The brief tasks give up their pages too soon to fill the cache.
            tasks, options = [self._long[0], *self._preemption], _cache_of(SMALL_CACHE)
        observed = launch_and_kill(self.harness, name, tasks, split, options, steps)
        equal = self._compare(observed)
        _require(observed.preempted > 0, "no task was preempted")
        kill = f"killed after {observed.decode_steps} decode steps"
        return f"{equal}; {kill}, and {observed.preempted} preempted"

    def wide_batch(self) -> str:
        tasks = self.tasks.wide_batch()

        def run_alone(task: Path) -> Observed:
            return launch(self.harness, task.stem, [task], ONE_RANK, _NO_CACHE)

        with ThreadPoolExecutor(3) as pool:
            alone = list(pool.map(run_alone, tasks))
        together = launch(self.harness, "wide", tasks, ONE_RANK, [])
        equal = compare_outcomes(together.outcomes, [each.outcomes[0] for each in alone])
        per_step = sum(each.decode_steps for each in alone) / together.decode_steps
        _require(per_step > len(tasks) / 2, f"a step had only {per_step:.1f} tasks")
        return f"{equal}; {per_step:.1f} tasks of 8 rows in a step"

    def _compare(self, observed: Observed) -> str:
        return compare_outcomes(observed.outcomes, self.cold)

    def _check_hits(self, observed: Observed) -> str:
        hits, lead = observed.hits[: len(self._shared)], self.tasks.lead
        if self._has_pictures:
            first, inside, past, other = hits
            end = picture_end(observed.outcomes[1])
            is_right = first == 0 < other <= PICTURE_START < inside < end <= past
            _require(is_right, f"hits of {hits}, with a picture from {PICTURE_START} to {end}")
        else:
            _require(hits == [0, lead + 3 * PAGE, lead + 4 * PAGE], f"hits of {hits}")
        return f"hits of {hits}"


def _prepare(harness: Harness, name: str, find: Callable[[], Path]) -> _Checks:
    folder = harness.scratch / "caching" / name
    model = endless(find(), folder / "model")
    if name == "llama-token-rules":
        # Its own rules allow only short answers. This one reads a row's whole history.
        write_json(model / "generation_config.json", {"no_repeat_ngram_size": 2})
    if "text_config" in (config := read_json(model / "config.json")):
        config["text_config"]["eos_token_id"] = None
        write_json(model / "config.json", config)
    return _Checks(harness, name, Tasks(model, folder, 33 * PAGE if name == REAL_HEADS else 0))


def _finders(harness: Harness) -> dict[str, Callable[[], Path]]:
    """By name, what makes a model. One of each maker comes first, so that they all run at once."""
    models = harness.models

    def made_by(maker: str, name: str) -> Path:
        return models.with_tasks(maker) / "models" / name

    by_maker: list[dict[str, Callable[[], Path]]] = [
        {REAL_HEADS: models.real_heads},
        {f"vision-{name}": partial(made_by, "vision", name) for name in VISION},
        {f"vision-{name}": partial(made_by, "towers", name) for name in TOWERS},
        {f"modern-{name}": partial(made_by, "modern", name) for name in MODERN},
        {name: partial(models.tiny, name) for name in TINY},
    ]
    ranked = [(index, *each) for maker in by_maker for index, each in enumerate(maker.items())]
    ranked.sort(key=lambda each: each[0])
    return {name: find for _, name, find in ranked if harness.wants(name)}


def _check_on_one_rank(harness: Harness, name: str, find: Callable[[], Path]) -> _Checks | None:
    try:
        checks = _prepare(harness, name, find)
    except Exception as error:
        harness.fail(f"caching: making {name}", error)
        return None
    harness.check(f"caching: {name}, cold", checks.run_cold)
    if not checks.cold:
        return None
    harness.check(f"caching: {name}, chunks of 64", checks.cached, ONE_RANK, PAGE)
    harness.check(f"caching: {name}, chunks of 192 and a kill", checks.killed)
    harness.check(f"caching: {name}, eviction", checks.evicted, ONE_RANK)
    harness.check(f"caching: {name}, preemption", checks.preempted)
    if name == _WIDE_BATCH_MODEL:
        harness.check(f"caching: {name}, 72 rows = solo runs", checks.wide_batch)
    return checks


def _check_on_three_ranks(harness: Harness, checks: _Checks) -> None:
    name = f"caching: {checks.name}, 3 ranks"
    for chunk in (PAGE, 3 * PAGE) if checks.name != REAL_HEADS else (16 * PAGE, 32 * PAGE):
        harness.check(f"{name}, chunks of {chunk}", checks.cached, TENSOR_PARALLEL, chunk)
    harness.check(f"{name}, eviction", checks.evicted, TENSOR_PARALLEL)
    for split in [TENSOR_PARALLEL, *[STAGES] * (checks.name == _DEVICE_MAP_MODEL)]:
        title = f"{name}, {split.mode}, a kill and a preemption"
        harness.check(title, checks.killed_and_preempted, split)


def run(harness: Harness) -> None:
    finders = _finders(harness)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        made = pool.map(partial(_check_on_one_rank, harness), finders, finders.values())
        models = [checks for checks in made if checks]

    # Only now, since every rank that waits for a peer takes turns on the card from the others.
    with ThreadPoolExecutor(_GROUPS_AT_ONCE) as pool:
        for checks in models:
            if not checks.name.startswith(_ONE_RANK_ONLY):
                pool.submit(_check_on_three_ranks, harness, checks)
