"""Compiles the text that Apache TVM prints, before and after its `LegalizeOps`. docs/relax.md explains what counts.

    python -m conformance.tvm_scripts [--onnx] [pattern]

The scripts come from TVM's PyTorch importer, for the models below, or from its ONNX importer, for ONNX's node tests.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import re
import statistics
import sys
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers
import tvm
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.torch import from_exported_program

import supple
from conformance import onnx_nodes
from supple.script import parse

TOLERANCE, SLOWEST = 1e-4, 1.5
ROUNDS, SECONDS_A_ROUND = 9, 0.03
_TEXT = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}


class Calling(nn.Module):
    """`function(*layers, *arguments)`."""

    def __init__(self, function: Callable[..., torch.Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
        return self.function(*self.layers, *arguments)


def family(kind: str, **options: object) -> nn.Module:
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    return Calling(lambda layer, x: layer(x).last_hidden_state, model)


def language(kind: str, **options: object) -> nn.Module:
    return family(kind, num_hidden_layers=2, use_cache=False, **_TEXT | options)


def tokens() -> torch.Tensor:
    return torch.randint(3, 1000, (2, 64))


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    example: tuple[int, ...] | Callable[[], torch.Tensor]
    symbolic_axis: int | None = None


ROWS, IMAGE, PHOTO = (4, 128, 256), (2, 32, 56, 56), (1, 3, 128, 128)
MODELS = {
    "linear": Model(lambda: nn.Linear(256, 512), ROWS),
    "linear, any length": Model(lambda: nn.Linear(256, 512), ROWS, 1),
    "mlp": Model(lambda: nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)), ROWS),
    "layer norm": Model(lambda: nn.LayerNorm(256), ROWS, 0),
    "rms norm": Model(lambda: nn.RMSNorm(256), ROWS),
    "group norm": Model(lambda: nn.GroupNorm(8, 32), IMAGE),
    "instance norm": Model(lambda: nn.InstanceNorm2d(32, affine=True), IMAGE),
    "softmax": Model(lambda: nn.Softmax(-1), ROWS),
    "log softmax": Model(lambda: nn.LogSoftmax(1), ROWS),
    "activations": Model(lambda: nn.Sequential(nn.SiLU(), nn.Hardswish(), nn.ELU(), nn.Softplus(), nn.PReLU()), IMAGE),
    "embedding": Model(lambda: nn.Embedding(1000, 1024), tokens),
    "conv1d": Model(lambda: nn.Conv1d(128, 128, 5, 2, 2), ROWS),
    "conv2d": Model(lambda: nn.Sequential(nn.Conv2d(32, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU()), IMAGE),
    "conv2d, any batch": Model(lambda: nn.Conv2d(32, 64, 3, 2, 1), IMAGE, 0),
    "conv2d, grouped": Model(lambda: nn.Conv2d(32, 64, 3, 1, 2, 2, groups=2), IMAGE),
    "conv2d, depthwise": Model(lambda: nn.Conv2d(32, 32, 3, 1, 1, groups=32), IMAGE),
    "conv2d, transposed": Model(lambda: nn.ConvTranspose2d(32, 32, 4, 2, 1), IMAGE),
    "conv3d": Model(lambda: nn.Conv3d(16, 32, 3), (1, 16, 12, 20, 20)),
    "max pool": Model(lambda: nn.MaxPool2d(3, 2, 1), IMAGE),
    "average pool": Model(lambda: nn.AvgPool2d(3, 2, 1), IMAGE),
    "adaptive pool": Model(lambda: nn.AdaptiveAvgPool2d(5), IMAGE),
    "upsample, nearest": Model(lambda: nn.Upsample(scale_factor=2), IMAGE),
    "upsample, bilinear": Model(lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "pixel shuffle": Model(lambda: nn.PixelShuffle(2), IMAGE),
    "reflection": Model(lambda: nn.ReflectionPad2d(3), IMAGE),
    "slices": Model(lambda: Calling(lambda x: torch.cat([x[:, 1::2], x[:, :9].flip(1), x.tril()], 1)), ROWS),
    "statistics": Model(lambda: Calling(lambda x: x.var(1) + x.sum(1) + x.mean(1)), ROWS),
    "argmax": Model(lambda: Calling(lambda x: x.argmax(-1).float() + x.max(-1)[0]), ROWS),
    "assignment": Model(lambda: Calling(lambda x: torch.slice_scatter(x, x[:, :8] * 2, 1, 4, 12).roll(3, 2)), ROWS),
    "cumsum": Model(lambda: Calling(lambda x: x.cumsum(-1)), ROWS),
    "attention": Model(lambda: Calling(lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1)), (2, 4, 128, 64)),
    "encoder layer": Model(lambda: nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), ROWS),
    "lstm": Model(lambda: Calling(lambda layer, x: layer(x)[0], nn.LSTM(256, 256, batch_first=True)), (8, 6, 256)),
    "gru": Model(lambda: Calling(lambda layer, x: layer(x)[0], nn.GRU(256, 256, batch_first=True)), (8, 6, 256)),
    "BERT": Model(partial(language, "bert"), tokens),
    "Llama": Model(partial(language, "llama", num_key_value_heads=2), tokens),
    "ViT": Model(partial(language, "vit", image_size=128), PHOTO),
    "ResNet": Model(partial(family, "resnet", depths=[1, 1, 1], hidden_sizes=[64, 128, 256]), PHOTO),
    "MobileNetV2": Model(partial(family, "mobilenet_v2", depth_multiplier=0.5, initializer_range=0.2), PHOTO),
    "ConvNeXt": Model(partial(family, "convnext", depths=[1, 1], hidden_sizes=[48, 96], num_stages=2), PHOTO),
}


def scripts(imported: Callable[[], tvm.IRModule]) -> list[str] | None:
    """None where TVM itself fails."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            module = imported()
            return [x.script(show_meta=True) for x in (module, relax.transform.LegalizeOps()(module))]
    except Exception:
        return None


def times(calls: list[Callable[[], object]]) -> list[float]:
    def once(call: Callable[[], object]) -> float:
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS_A_ROUND:
            call()
            count += 1
        return (time.perf_counter() - start) / count

    return [statistics.median(own) for own in zip(*([once(x) for x in calls] for _ in range(ROUNDS)), strict=True)]


def model_scripts(model: Model) -> tuple[list[str] | None, torch.Tensor, torch.Tensor]:
    """With an argument, and eager's result for it."""
    torch.manual_seed(0)
    layer, x = model.build().eval(), model.example() if callable(model.example) else torch.randn(model.example)
    sizes = None if model.symbolic_axis is None else torch.export.ShapesCollection()
    if sizes is not None:
        sizes[x] = {model.symbolic_axis: torch.export.Dim.DYNAMIC}
    program = torch.export.export(layer, (x,), dynamic_shapes=sizes)
    x = x if model.symbolic_axis is None else torch.cat([x, x.narrow(model.symbolic_axis, 0, 1)], model.symbolic_axis)
    with torch.no_grad():
        return scripts(partial(from_exported_program, program)), x, layer(x)


def check_models(pattern: str) -> Iterator[str]:
    print(f"{'':<22}{'error':>9}{'legalised':>11}{'ms':>9}{'legalised':>11}{'ratio':>7}")
    for name in filter(re.compile(pattern).search, MODELS):
        texts, x, expected = model_scripts(MODELS[name])
        try:
            calls = [partial(supple.compile(parse(text)), x) for text in texts or ()]
        except supple.SuppleError as error:
            print(f"{name:<22}{error}")
            yield "failed"
            continue
        if not calls:
            print(f"{name:<22}TVM does not import it")
            continue
        errors = [((tree_leaves(call())[0] - expected).abs().max() / expected.abs().max()).item() for call in calls]
        plain, legalised = (1e3 * seconds for seconds in times(calls))
        print(f"{name:<22}{errors[0]:9.0e}{errors[1]:11.0e}{plain:9.3f}{legalised:11.3f}{legalised / plain:7.2f}")
        is_right = all(error < TOLERANCE for error in errors)
        yield "failed" if not is_right else "passed" if legalised < SLOWEST * plain else "slow"


def judge_node(case: onnx_nodes.Case, text: str) -> tuple[str, str]:
    try:
        results = [supple.compile(parse(text))(*inputs) for inputs, _ in case.data_sets[:1]]
        for actual, expected in zip(tree_leaves(results), case.data_sets[0][1], strict=True):
            onnx_nodes.compare(case, np.asarray(actual), expected)
    except supple.SuppleError as error:
        return "refused", str(error)
    except (AssertionError, ValueError) as error:
        return "failed", str(error)
    return "passed", ""


def is_right_in_tvm(case: onnx_nodes.Case) -> bool:
    (inputs, outputs), *_ = case.data_sets
    try:
        machine = relax.VirtualMachine(tvm.compile(from_onnx(case.model), "llvm"), tvm.cpu())
        results = machine["main"](*map(tvm.runtime.tensor, inputs))
        for actual, expected in zip(results if len(outputs) > 1 else [results], outputs, strict=True):
            onnx_nodes.compare(case, actual.numpy(), expected)
    except Exception:
        return False
    return True


def check_nodes(pattern: str) -> Iterator[str]:
    for case in onnx_nodes.load_cases():
        is_chosen = re.search(pattern, case.name) and "expanded" not in case.name
        texts = scripts(partial(from_onnx, case.model)) if is_chosen else None
        verdicts = [judge_node(case, text) for text in dict.fromkeys(texts or ())]
        if any(verdict != "passed" for verdict, _ in verdicts) and not is_right_in_tvm(case):
            continue
        for form, (verdict, reason) in zip(("", ", legalised"), verdicts, strict=False):
            if verdict != "passed":
                print(f"{verdict:<8}{case.name}{form}: {textwrap.shorten(reason, 250)}", flush=True)
            yield verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose name this expression matches")
    parser.add_argument("--onnx", action="store_true", help="run the node tests that TVM itself passes")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    tally = Counter((check_nodes if arguments.onnx else check_models)(arguments.pattern))
    print(f"TVM {tvm.__version__}: {', '.join(f'{count} {verdict}' for verdict, count in tally.items())}")
    return int("failed" in tally)


if __name__ == "__main__":
    sys.exit(main())
