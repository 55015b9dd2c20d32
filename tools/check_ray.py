"""Runs both Ray examples on a local cluster with two worker nodes, and kills a worker in the middle of each."""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # which keeps every node on the loopback address
sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import numpy as np
import ray
import ray_batch
import ray_serve
from ray import serve
from ray.cluster_utils import Cluster
from sentence_transformers import SentenceTransformer

import supple

QUESTION = "Why is the sky blue?"


def workers(kind: str) -> list[int]:
    """The processes of this cluster's living actors of one class."""
    actors = ray._private.state.actors().values()  # the public listing needs the dashboard
    return [x["Pid"] for x in actors if x["State"] == "ALIVE" and kind in x["ActorClassName"]]


def until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.5)


def check_batch() -> None:
    rows, killed = [], None
    for row in ray_batch.embedded().iter_rows():
        rows.append(row)
        if killed is None and len(rows) >= 600 and len(both := workers("_Worker")) == 2:
            os.kill(killed := both[0], signal.SIGKILL)
            print(f"killed a worker after {len(rows)} rows", flush=True)
    assert killed and sorted(row["id"] for row in rows) == list(range(6000)), "each row comes once"
    expected = SentenceTransformer(ray_batch.MODEL).encode([row["text"] for row in rows[::40]])
    np.testing.assert_allclose([row["embedding"] for row in rows[::40]], expected, atol=1e-4)
    print(f"all {len(rows)} rows are there, with eager's embeddings")


def check_serve() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ray_serve.start(port=port)
    messages = [{"role": "user", "content": QUESTION}]
    expected = supple.Generator(ray_serve.MODEL, quantize="w8a8").chat(messages, max_new_tokens=32)
    assert ray_serve.ask(QUESTION, port) == expected
    first, second = workers("Supple")
    os.kill(first, signal.SIGKILL)
    until(lambda: first not in workers("Supple"), "the replica is seen to be dead")
    assert [ray_serve.ask(QUESTION, port) for _ in range(6)] == [expected] * 6
    until(lambda: len(set(workers("Supple")) - {second}) == 1, "the replica starts again")
    print("the deployment answered without one replica, and replaced it")
    serve.shutdown()


def main() -> None:
    memory = {"object_store_memory": 1 << 30, "node_ip_address": "127.0.0.1"}
    # Even with its statistics off, the dashboard's process asks cloud metadata addresses and reports to Ray's makers.
    with patch("ray._private.node.Node.start_api_server"):
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory})
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, **memory)
        ray.init(cluster.address, log_to_driver=False)
        check_batch()
        check_serve()
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
