"""A chat's answer, read on a thread of its own, with the time of each piece of text."""

import json
import threading
import time
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from itertools import pairwise

from reference.gpu_check.harness import CheckError
from reference.gpu_check.server import Server
from reference.shapes import Json


class Stream:
    """The request is sent at once. Its answer is sampled with a fixed seed, to its full length."""

    def __init__(
        self,
        server: Server,
        messages: list[Json],
        tokens: int,
        timeout: float,
        options: Json | None = None,
    ) -> None:
        self.arrivals: list[float] = []
        self.text = ""
        self.usage: Json = {}
        self._tokens, self._timeout = tokens, timeout
        self._error: Exception | None = None
        self._is_closed = False
        self._ended = 0.0
        self._process = server.process
        connection = HTTPConnection(server.connection.host, server.connection.port, timeout)
        # Greedy decoding of random weights may repeat one token, even one that has no text.
        request = {
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 1,
            "seed": 1,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(options or {}),
        }
        arguments = (replace(server, connection=connection), request)
        self._reader = threading.Thread(target=self._read, args=arguments, daemon=True)
        self.sent = time.monotonic()
        self._reader.start()

    def _read(self, server: Server, request: Json) -> None:
        try:
            with closing(server.connection), server.post("/v1/chat/completions", request) as lines:
                for line in lines:
                    if self._is_closed:
                        return
                    if line.startswith(b"data: {"):
                        self._note(time.monotonic(), json.loads(line.removeprefix(b"data: ")))
            self._ended = time.monotonic()
            if self.usage.get("completion_tokens") != self._tokens:
                raise CheckError(f"a stream did not end with {self._tokens} tokens: {self.usage}")
        except Exception as error:
            self._error = error

    def _note(self, now: float, chunk: Json) -> None:
        if "error" in chunk:
            raise CheckError(f"a stream failed: {chunk['error']}")
        self.usage = chunk.get("usage") or self.usage
        if text := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
            self.text += text
            self.arrivals.append(now)

    def close(self) -> None:
        """Hangs up at the next event, which cancels the request."""
        self._is_closed = True
        self._reader.join(1)

    def wait_for(self, pieces: float) -> None:
        """Returns once so many pieces of text have come, or the whole answer."""
        self._process.wait_until(
            lambda: len(self.arrivals) >= pieces or not self._reader.is_alive(),
            self._timeout,
            "ended, or did not continue a stream in time",
        )
        if self._error:
            raise self._error

    def finish(self) -> "Stream":
        with closing(self):
            self.wait_for(float("inf"))
        return self

    def first_token_s(self) -> float:
        """An answer with no text at all is first seen at its end."""
        return min(self.arrivals, default=self._ended) - self.sent

    def gaps_after(self, start: float) -> list[float]:
        """The times between pieces of text, from the one that `start` falls in."""
        return [later - earlier for earlier, later in pairwise(self.arrivals) if later > start]
