"""No answer depends on the source of drafts, on any ranks, in a batch or across a kill.

Random models agree with no drafter, so most requests leave them only a few letters.
"""

import json
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

from reference.files import write_json
from reference.gpu_check.caching_launch import ONE_RANK, STAGES, TENSOR_PARALLEL, Split
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.server import Server, serve
from reference.gpu_check.speculation.launch import (
    GROUPS_AT_ONCE,
    accepted_and_rejected,
    on_split,
    run_prompt,
)
from reference.processes import Command
from reference.rank_memory import children_of
from reference.shapes import END, Json
from reference.tasks import text_of

_LETTERS, _VOCAB = list(b"abc"), 320
_TOKENS, _CHUNKS_BEFORE_KILL = 48, 12
# A lone rank is so fast that a short answer would end before the signal came.
_KILLED_TOKENS = {1: 400, 3: 64}
_OPTIONS: Command = ["--dtype", "bfloat16", "--context", 512, "--chunk-tokens", 64]

_FEW: Json = {"logit_bias": {str(token): 50 for token in _LETTERS}}
_SAMPLED: Json = {"temperature": 1.5, "top_p": 0.95, "seed": 1}
_PENALTIES: Json = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.05}
_LIST = {"type": "array", "items": {"enum": ["on", "off"]}, "minItems": 40}
_REQUESTS: list[Json] = [
    _FEW,
    _FEW | _PENALTIES,
    _FEW | _SAMPLED | _PENALTIES,
    _FEW | _SAMPLED | {"n": 2},
    _FEW | _SAMPLED | {"stop": ["abca", "ccb"]},
    {"logit_bias": _FEW["logit_bias"] | {str(END): 50}, "min_tokens": 12} | _SAMPLED,
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _LIST}}},
    _SAMPLED,
]


def _request(options: Json, tokens: int = _TOKENS) -> Json:
    request = {"messages": [{"role": "user", "content": text_of(80)}], "max_tokens": tokens}
    return request | {"temperature": 0, "logprobs": True, "top_logprobs": 5} | options


def _complete(server: Server, options: Json) -> object:
    own = server.with_new_connection()
    with closing(own.connection):
        return json.load(own.post("/v1/chat/completions", _request(options)))["choices"]


def _stream(server: Server, tokens: int, with_a_kill: bool) -> object:
    choices, times = [], []
    for chunk in server.chunks(_request(_FEW | _SAMPLED | _PENALTIES, tokens)):
        choices.append(chunk["choices"])
        times.append(time.monotonic())
        if with_a_kill and len(times) == _CHUNKS_BEFORE_KILL:
            os.kill(max(children_of(server.process.child.pid)), signal.SIGKILL)
    gaps = [later - earlier for earlier, later in pairwise(times[_CHUNKS_BEFORE_KILL - 1 :])]
    if with_a_kill and max(gaps, default=0) < 0.2:
        raise CheckError("the answer was complete before the kill took effect")
    return choices


def _with_generation(model: Path, copy: Path, generation: Json) -> Path:
    write_json(copy / "generation_config.json", generation)
    for path in model.iterdir():
        if not (copy / path.name).exists():
            (copy / path.name).symlink_to(path)
    return copy


@dataclass
class _Case:
    harness: Harness
    name: str
    find_model: Callable[[], Path]
    # Without one, the drafts are those of the model's head, or else of look-up.
    find_draft: Callable[[], Path] | None
    speculate: str
    split: Split
    plain: list[object] = field(default_factory=list)
    plain_streams: dict[int, object] = field(default_factory=dict)

    def _source(self) -> Command:
        draft: Command = ["--draft", self.find_draft()] if self.find_draft else []
        return ["--speculate", self.speculate, *draft]

    def _folder(self, kind: str) -> Path:
        return self.harness.scratch / "speculation" / f"{self.name}-{kind}"

    def _served(self, split: Split) -> Command:
        return ["--model", self._folder("served"), *_OPTIONS, *on_split(self.harness, split)]

    def digest(self) -> str:
        others = [token for token in range(_VOCAB) if token not in _LETTERS]
        model = self.find_model()
        model = _with_generation(model, self._folder("letters"), {"suppress_tokens": others})
        options: Command = ["--model", model, *_OPTIONS, "--prompt", text_of(80), "--seed", 1]
        options = [*options, "--temperature", "1.5", "--max-new-tokens", 200]
        # A drafter does not count its own drafts, so even the model itself is sometimes wrong.
        options = [*options, "--frequency-penalty", "0.3"]
        sources: dict[str, Command] = {"off": ["--speculate", "off"], "on": self._source()}
        plain, own = (
            run_prompt(self.harness, f"{self.name}-{kind}", ONE_RANK, [*options, *source])
            for kind, source in sources.items()
        )
        if own["logits_sha256"] != plain["logits_sha256"]:
            raise CheckError("the digest differs from that of plain decoding")
        return f"one digest; {accepted_and_rejected(own)}"

    def on_one_rank(self) -> str:
        _with_generation(self.find_model(), self._folder("served"), {"eos_token_id": END})
        options = [*self._served(ONE_RANK), "--speculate", "off"]
        with serve(self.harness, f"speculation-{self.name}-off", options) as server:
            self.plain_streams = {n: _stream(server, n, False) for n in _KILLED_TOKENS.values()}
            self.plain = [_complete(server, request) for request in _REQUESTS]
        return self.together(ONE_RANK)

    def together(self, split: Split) -> str:
        name, tokens = f"speculation-{self.name}-{split.ranks}", _KILLED_TOKENS[split.ranks]
        with (
            serve(self.harness, name, [*self._served(split), *self._source()]) as server,
            ThreadPoolExecutor(len(_REQUESTS)) as pool,
        ):
            jobs = [pool.submit(_complete, server, request) for request in _REQUESTS]
            answers = [_stream(server, tokens, True), *(job.result() for job in jobs)]
            counts = server.drafts()
        pairs = zip(answers, [self.plain_streams[tokens], *self.plain], strict=True)
        if differing := [at for at, (own, plain) in enumerate(pairs) if own != plain]:
            raise CheckError(f"requests {differing} differ, of which 0 is the stream")
        return f"{len(answers)} answers equal across a kill; {accepted_and_rejected(counts)}"


def _cases(harness: Harness) -> list[_Case]:
    models, case = harness.models, partial(_Case, harness)

    def modern(name: str) -> Callable[[], Path]:
        return lambda: models.with_tasks("modern") / "models" / name

    dense, hybrid = models.real_heads, modern("qwen3-5")
    head, expert_head = (partial(models.with_head, name) for name in ("qwen3-5", "qwen3-5-moe"))
    return [
        case("dense-look-up", dense, None, "auto", STAGES),
        case("dense-hybrid-draft", dense, hybrid, "3", TENSOR_PARALLEL),
        case("experts-dense-draft", modern("qwen3-moe"), dense, "2", TENSOR_PARALLEL),
        case("windows-own-draft", modern("gemma3"), modern("gemma3"), "15", STAGES),
        case("hybrid-look-up", hybrid, None, "15", TENSOR_PARALLEL),
        case("hybrid-head", head, None, "3", TENSOR_PARALLEL),
        case("hybrid-experts-head", expert_head, None, "7", STAGES),
    ]


def run(harness: Harness) -> None:
    cases = _cases(harness)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 2 * len(cases))) as pool:
        for case in cases:
            title = f"speculation: equality, {case.name}"
            pool.submit(harness.check, f"{title}, 1 rank", case.on_one_rank)
            pool.submit(harness.check, f"{title}, digest", case.digest)
    with ThreadPoolExecutor(GROUPS_AT_ONCE) as pool:
        for case in sorted(cases, key=lambda case: case.split == STAGES):
            title = f"speculation: equality, {case.name}, 3 ranks, {case.split.mode}"
            if case.plain:
                pool.submit(harness.check, title, case.together, case.split)
