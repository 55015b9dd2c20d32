"""PyTorch's own `cuda` tensors, streams and allocator. No kernel of PyTorch's is needed but copies."""

import copy

import pytest
import torch
from torch import nn

import supple
from supple.script import R
from tests.targets.gpu.support import GPU

pytestmark = pytest.mark.skipif(GPU != "cuda" or not torch.cuda.is_available(), reason="needs PyTorch on CUDA")


@pytest.fixture(scope="module")
def doubled():
    return supple.compile(supple.trace(lambda x: x + x, R.Tensor(("n",), "float32")), target=GPU)


def test_results_come_from_pytorchs_allocator_and_go_back(doubled):
    x = torch.ones(1 << 19).cuda()
    doubled(x), torch.cuda.synchronize(), supple.empty(1, device=GPU)
    before = torch.cuda.memory_allocated()
    result = doubled(x)
    assert torch.cuda.memory_allocated() - before >= x.nbytes - 1024 and result.cpu().eq(2).all()
    torch.cuda.synchronize()
    del result
    torch.cuda.synchronize(), supple.empty(1, device=GPU)
    assert torch.cuda.memory_allocated() <= before + 1024


@pytest.mark.parametrize("is_exported", [False, True])
def test_neither_allocator_starves_the_other(is_exported):
    most = int(torch.cuda.get_device_properties(0).total_memory * 0.6)
    for _ in range(2):
        torch.empty(most, dtype=torch.uint8, device=GPU)
        own = supple.empty(most, "uint8", GPU)
        own = torch.from_dlpack(own) if is_exported else own
        del own
    with pytest.raises(MemoryError, match="cannot allocate"):
        supple.empty(2 * most, "uint8", GPU)


def test_a_result_is_not_reused_while_another_stream_reads_it(doubled):
    side, kept = torch.cuda.Stream(), torch.empty(1 << 19, device=GPU)
    result, other = doubled(torch.ones(1 << 19).cuda()), torch.zeros(1 << 19).cuda()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        kept.copy_(result)
    del result
    spoilers = [doubled(other), other.clone(), other.clone()]
    torch.cuda.current_stream().synchronize(), side.synchronize()
    assert kept.cpu().eq(2).all() and not spoilers[0].cpu().any()


def test_pytorch_gets_memory_back_only_after_work_on_another_stream(doubled):
    x, side = supple.from_dlpack(torch.ones(1 << 19)).to(GPU), torch.cuda.Stream()
    with torch.cuda.stream(side):
        result = doubled(x)
    del x
    spoilers = [torch.zeros(1 << 19).cuda() for _ in range(8)]
    assert (result.numpy() == 2).all() and not spoilers[0].cpu().any()


@pytest.mark.filterwarnings("error::supple.FallbackWarning")
@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend="supple"), supple.accelerate])
@torch.no_grad()
def test_a_model_follows_its_tensors_their_stream_and_new_weights(wrap):
    model, x = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 8)).eval(), torch.randn(9, 32)
    fast, side = wrap(own := copy.deepcopy(model).cuda()), torch.cuda.Stream()
    for _ in range(2):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.testing.assert_close(fast(x.cuda()).cpu(), model(x))
        own[0].weight.data.copy_(model[0].weight.mul_(2))
