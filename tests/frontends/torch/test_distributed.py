"""Two gloo processes on loopback. Run as a script, this file is one of them."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters

from tests.frontends.torch.harness import compiled
from tests.frontends.torch.training import Chain, Convolutional, Transformer, losses

RANKS = 2


class Wide(Chain):
    """Its weights fill several buckets of gradients, between which Dynamo splits the graph."""

    def __init__(self):
        super().__init__(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4))

    @staticmethod
    def batch():
        x = torch.randn(6, 512)
        return x, x[:, :4].argmax(1)


def data_parallel(architecture):
    def distribute(model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    def distribute_and_compile(model):
        return torch.compile(distribute(model), backend="supple", options={"fallback": False})

    counters.clear()
    histories = [losses(architecture, wrap, 1 + dist.get_rank()) for wrap in (distribute_and_compile, distribute)]
    assert counters["aot_autograd"]["ok"] >= (2 if architecture is Wide else 1), "the model was not compiled"
    return histories


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def with_gradient(model):
        result = model(x)
        return [*result.flatten().tolist(), *torch.autograd.grad(result.square().sum(), x)[0].flatten().tolist()]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6), nn.LayerNorm(6), nn.Softmax(-1))
    x = torch.randn(3, 6, requires_grad=True)
    expected = with_gradient(model)
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return [with_gradient(compiled(model)), expected]


def work(rank, folder):
    warnings.filterwarnings("error", "Supple leaves")
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    results = {model.__name__: data_parallel(model) for model in (Transformer, Convolutional, Wide)}
    (folder / f"{rank}.json").write_text(json.dumps({**results, "tensor_parallel": tensor_parallel()}))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "SUPPLE_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", "tests.frontends.torch.test_distributed"], Path(__file__).parents[3]
    processes = [subprocess.Popen([*command, str(rank), folder], cwd=root, env=environment) for rank in range(RANKS)]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.long
def test_data_and_tensor_parallelism_follow_eager(results):
    for rank in results:
        assert len(rank) == 4
        for name, (actual, expected) in rank.items():
            assert actual == pytest.approx(expected, abs=1e-4 if name == "tensor_parallel" else 1e-3), name


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
