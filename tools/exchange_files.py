"""Checks that saved files open on another platform.

python tools/exchange_files.py write FOLDER    # saves small models, and PyTorch's answers
python tools/exchange_files.py read FOLDER     # loads and checks each, and saves it again in its place
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

import supple

NEW_TOKENS = 8


def write(folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=200, initializer_range=0.2, eos_token_id=None, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 200, (1, 20))
    supple.Generator(model, 64).save(folder / "generator.supple")
    layer, x = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), torch.randn(2, 50, 64)
    supple.compile(layer, (x,)).save(folder / "float32.supple")
    supple.compile(layer, (x,), quantize="w8a8").save(folder / "w8a8.supple")
    with torch.no_grad():
        tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        np.savez(folder / "answers.npz", prompt=prompt, tokens=tokens, x=x, y=layer(x))


def read(folder: Path) -> None:
    answers = np.load(folder / "answers.npz")
    for name, tolerance in (("float32", 1e-4), ("w8a8", 5e-2), ("generator", 0)):
        loaded = supple.load(path := folder / f"{name}.supple")
        if name == "generator":
            np.testing.assert_array_equal(loaded.generate(answers["prompt"], NEW_TOKENS), answers["tokens"])
        else:
            np.testing.assert_allclose(loaded(answers["x"]), answers["y"], rtol=0, atol=tolerance)
        loaded.save(path)
        print(f"{path.name} is right on {sys.platform}", flush=True)


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
