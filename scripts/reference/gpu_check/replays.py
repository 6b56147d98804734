"""What a real task loses when it interrupts a replay of `node`, on one rank of the full shape.

A second launcher stands in for the stock worker, and keeps its own copy of the model loaded.
"""

import json
import queue
import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.models import endless
from reference.processes import Process
from reference.shapes import Json
from reference.tasks import HEARTBEAT, task, text_of

_ROUNDS = 3
_CONTEXT = 2048


@dataclass(frozen=True)
class _Worker:
    process: Process
    exchange: Callable[[str], str | bytes]
    harness: Harness

    def seconds(self, args: Json) -> float:
        """From sending the task to its successful reply."""
        frame = {
            "task_name": "inference",
            "task_type": 1,
            "task_id": "timed",
            "models": [],
            "task_args": json.dumps(args),
            "output_dir": str(self.harness.scratch / "replays/result"),
        }
        started = time.monotonic()
        reply = json.loads(self.exchange(json.dumps({"task": frame})))
        if reply["result"]["status"] != "success":
            raise self.process.error(f"answered {reply['result']}")
        return time.monotonic() - started

    def logged(self, words: str) -> int:
        return self.process.stderr().count(words)

    def state(self) -> str:
        url = re.findall(r"listening on (\S+)", self.process.stderr())[0]
        with build_opener(ProxyHandler({})).open(f"{url}/status") as response:
            return str(json.load(response)["state"])

    def wait_until(self, condition: Callable[[], bool]) -> None:
        self.process.wait_until(condition, self.harness.timeout, "never got there")


@contextmanager
def _worker(harness: Harness) -> Iterator[_Worker]:
    # Only this section needs the package.
    from websockets.sync.server import ServerConnection, serve

    connections: queue.Queue[ServerConnection] = queue.Queue()
    done = threading.Event()

    def welcome(connection: ServerConnection) -> None:
        connection.recv()
        connection.send(json.dumps({"worker_id": 1}))
        connections.put(connection)
        done.wait()

    folder = harness.scratch / "replays"
    (folder / "result").mkdir()
    plan = ["--ranks", "1", "--threads", "1", "--context", str(_CONTEXT)]
    stock = [str(harness.product.binaries / "crynux-launch"), "node", "--unverified", *plan]
    with serve(welcome, "127.0.0.1", 0, ping_interval=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = [
            f"cw_node_url=ws://127.0.0.1:{server.socket.getsockname()[1]}/",
            "cw_worker_role=inference",
            f"cw_pid_file={folder / 'pid'}",
        ]
        arguments = ["node", "--delegate", shlex.join(["exec", *stock, "--device", harness.device])]
        # No pass, so that only a task that has itself agreed runs natively.
        arguments += [*plan, "--verify-tokens", "1000000", "--listen", "127.0.0.1:0"]
        product = replace(harness.product, wrapper=["env", *variables])
        process = product.start(
            [*arguments, "--records", folder / "records"], harness.logs / "node"
        )
        try:
            connection = connections.get(timeout=harness.timeout)

            def exchange(frame: str) -> str | bytes:
                connection.send(frame)
                return connection.recv(harness.timeout)

            yield _Worker(process, exchange, harness)
        finally:
            process.child.terminate()
            done.set()
            process.child.wait(harness.timeout)


def _measure(harness: Harness, model: Path) -> str:
    def heartbeat(new_tokens: int) -> Json:
        return task(model, "bfloat16", text_of(100), max_new_tokens=new_tokens, **HEARTBEAT)

    native = heartbeat(2)
    delegated = native | {"unknown": True}
    # How far into the load or the answer a replay is interrupted.
    delay = 1.5 if harness.device == "cuda" else 0.0
    with _worker(harness) as worker:

        def rounds(args: Json, state: str | None = None) -> float:
            times = []
            for _ in range(_ROUNDS):
                if state:
                    worker.wait_until(lambda: worker.state() == state)
                    time.sleep(delay + 0.3)
                times.append(worker.seconds(args))
            return median(times)

        cold = worker.seconds(delegated)
        quiet = {"delegated": rounds(delegated)}
        worker.seconds(native)
        worker.wait_until(lambda: worker.logged("agrees with") == 1)
        quiet["native"] = rounds(native)

        worker.seconds(heartbeat(1800 if harness.device == "cuda" else 900))
        lost = {
            "delegated, while loading": rounds(delegated, "starting") - quiet["delegated"],
            "delegated, while decoding": rounds(delegated, "serving") - quiet["delegated"],
            "native, while decoding": rounds(native, "serving") - quiet["native"],
        }
        worker.wait_until(lambda: worker.logged("agrees with") == 2)
        counts = [worker.logged(it) for it in ("was interrupted", "runs natively", "was unloaded")]
    if counts != [3 * _ROUNDS, 2 * _ROUNDS, 0]:
        raise CheckError(f"interrupted replays, native tasks and unloaded models were {counts}")
    harness.figures["replays"] = {"cold_seconds": cold, "quiet_seconds": quiet, "lost": lost}
    losses = "; ".join(f"{name}: {1000 * seconds:.0f} ms" for name, seconds in lost.items())
    return f"{losses}; a cold delegate takes {cold:.1f} s"


def run(harness: Harness) -> None:
    weights = harness.models.small() if harness.device == "cpu" else harness.models.whole()
    model = endless(weights, harness.scratch / "replays/model")
    harness.check("replays: what an interruption costs a task", _measure, harness, model)
