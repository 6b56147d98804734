"""Requests that make a server take all the memory that its plan has."""

import base64
import io
import json
import math
import random
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection

from PIL import Image

from reference.gpu_check.harness import CheckError
from reference.gpu_check.server import Server
from reference.shapes import Json

# In ascending order no decode graph can use the memory of an earlier one.
_BATCHES = (1, 2, 3, 6, 12, 24, 48)
_CLIENTS = 56
_NEW_TOKENS = 32
# This uses the sampler's scratch space, and a mask of seen tokens for each row.
_SAMPLING: Json = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "ignore_eos": True}


def _png(side: int) -> bytes:
    pixels = b"".join(bytes([row % 251]) * side for row in range(side))
    file = io.BytesIO()
    Image.frombytes("L", (side, side), pixels).save(file, "PNG")
    return file.getvalue()


class Load:
    def __init__(self, server: Server, plan: Json) -> None:
        self._server, self._plan = server, plan
        self._random = random.Random(0)

    def capture_graphs(self) -> None:
        for rows in _BATCHES:
            self._together(self._streams(rows))

    def fill_context(self) -> None:
        context = self._plan["context"]
        long = {**self._completion(context - _NEW_TOKENS), "max_tokens": 2 * _NEW_TOKENS}
        usage, *_ = self._together([long, *self._streams(_BATCHES[-1])])
        if usage["total_tokens"] < context:
            raise CheckError(f"the answer ended before the context of {context}: {usage}")

    def fill_pools(self) -> None:
        """No two prompts share a prefix, so each leaves its pages and states in the cache."""
        plan, paging = self._plan, self._plan["paging"]
        count = max(paging["states"], _CLIENTS)
        spare = plan["token_capacity"] - plan["context"]
        length = math.ceil(spare / count) + 4 * paging["page_tokens"]
        self._together(self._completion(length) for _ in range(count))

    def show_picture(self, processor: Json) -> int:
        """Returns the tokens of the largest picture that the processor allows."""
        token_side = processor["patch_size"] * processor["merge_size"]
        across = math.isqrt(processor["size"]["longest_edge"]) // token_side
        url = f"data:image/png;base64,{base64.b64encode(_png(across * token_side)).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
        chat = {"messages": [{"role": "user", "content": content}], "max_tokens": _NEW_TOKENS}
        usage, *_ = self._together([chat, *self._streams(_BATCHES[-2])])
        if usage["prompt_tokens"] < across**2:
            raise CheckError(f"the picture did not make {across**2} tokens: {usage}")
        return int(across**2)

    def _completion(self, prompt_tokens: int) -> Json:
        return {"prompt": list(self._random.randbytes(prompt_tokens)), "max_tokens": _NEW_TOKENS}

    def _streams(self, count: int) -> list[Json]:
        """They end one after another, so the batch has every size on its way down."""
        return [{**self._completion(24), "max_tokens": _NEW_TOKENS + row} for row in range(count)]

    def _together(self, requests: Iterable[Json]) -> list[Json]:
        with ThreadPoolExecutor(_CLIENTS) as pool:
            return list(pool.map(self._stream, requests))

    def _stream(self, request: Json) -> Json:
        """Returns the usage."""
        shared = self._server.connection
        connection = HTTPConnection(shared.host, shared.port, timeout=shared.timeout)
        path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        try:
            client = replace(self._server, connection=connection)
            response = client.post(path, {**request, **_SAMPLING, **streaming})
            lines = [line for line in response if line.startswith(b"data: {")]
        finally:
            connection.close()
        last = json.loads(lines[-1].removeprefix(b"data: "))
        if not last.get("usage"):
            raise CheckError(f"a stream ended with {last}")
        usage: Json = last["usage"]
        return usage
