"""A running `serve`."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPResponse

from reference.gpu_check.harness import CheckError, Harness
from reference.processes import Command, Process
from reference.shapes import Json


@dataclass(frozen=True)
class Server:
    process: Process
    connection: HTTPConnection

    def post(self, path: str, request: Json) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        self.connection.request("POST", path, json.dumps(request), headers)
        response = self.connection.getresponse()
        if response.status != 200:
            raise CheckError(f"serve answered {response.status}: {response.read().decode()}")
        return response

    def with_new_connection(self) -> "Server":
        shared = self.connection
        return replace(self, connection=HTTPConnection(shared.host, shared.port, shared.timeout))

    def chunks(self, request: Json) -> Iterator[Json]:
        """Streams a chat's answer, on a connection of its own."""
        own, streamed = self.with_new_connection(), request | {"stream": True}
        with closing(own.connection), own.post("/v1/chat/completions", streamed) as lines:
            for line in lines:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise CheckError(f"a stream failed: {chunk['error']}")
                    yield chunk

    def drafts(self) -> dict[str, int]:
        """`drafted_tokens` and `accepted_tokens` since the server started."""
        with closing(self.with_new_connection().connection) as connection:
            connection.request("GET", "/status")
            status = json.load(connection.getresponse())
        return {key: status[key] for key in ("drafted_tokens", "accepted_tokens")}


def on_ranks(harness: Harness, ranks: int) -> Command:
    sharing = ["--share-gpu"] if harness.device == "cuda" else ["--threads", "1"]
    return ["--ranks", ranks, "--step-timeout", 120, *sharing]


@contextmanager
def serve(harness: Harness, name: str, options: Command) -> Iterator[Server]:
    arguments = ["serve", *options, "--listen", "127.0.0.1:0"]
    process = harness.product.start(arguments, harness.logs / name)

    def addresses() -> list[str]:
        return re.findall(r"listening on http://([\d.:]+)\s", process.stderr())

    try:
        process.wait_until(addresses, harness.timeout, "never listened")
        yield Server(process, HTTPConnection(addresses()[0], timeout=harness.timeout))
        process.child.terminate()
        process.child.wait(harness.timeout)
    finally:
        process.kill()
