"""Weights in their stored type, rounded by `quantize=`, and in the blocks of a GGUF file."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import supple
from supple.ir.expr import Constant
from supple.llm.compiling.gguf_files import blocks_of
from supple.passes.quantize import quantize_weights
from tests.llm.models import MODELS, anew, byte_tokenizer, compiled, fast_generator, prompt, random_model, small_llama
from tests.support import quick
from tests.targets.cpu.support import module_of


def held(generator, fewest=2048):
    """The large constants."""
    return [x for x in generator._compiled.executable.constants if getattr(x, "size", 0) >= fewest]


def divergence(logits, expected, over_tokens=torch.mean):
    logs, exact = logits.log_softmax(-1), expected.log_softmax(-1)
    return over_tokens((exact.exp() * (exact - logs)).sum(-1))


@pytest.mark.parametrize("kind", quick(["llama", "mixtral"], "llama"))
def test_weights_are_held_once_in_their_stored_type(kind):
    generator, model = compiled(kind)
    assert {x.dtype.name for x in held(generator)} == {"bfloat16"}
    assert len(held(generator)) == sum(x.numel() >= 2048 for x in model.parameters())


def test_pages_and_experts_are_read_in_place():
    kernels = compiled("mixtral")[0]._compiled.executable.explain().kernels
    looking_up = [x.rule for x in kernels if "looked up in place" in x.methods]
    assert sorted(looking_up) == ["attention", "product", "product"]


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.001), pytest.param("w4a8", 0.3, marks=pytest.mark.long)])
def test_rounding_reaches_the_experts(quantize, most):
    model, tokens = random_model("mixtral", *MODELS["mixtral"]), prompt(2, 40)
    generator = fast_generator(model, 40, quantize)
    assert [x.shape for x in held(generator) if x.dtype.kind != "i"] == [model.model.embed_tokens.weight.shape]
    # Where two experts nearly tie, any rounding may choose the other, so a few tokens are far off.
    usual = divergence(generator.logits(tokens), compiled("mixtral")[1](tokens).logits, partial(torch.quantile, q=0.8))
    assert 1e-7 < usual < most


@pytest.mark.long
def test_large_channels_do_not_drown_the_others_and_neighbours_change_no_bit():
    model, tokens = small_llama(num_hidden_layers=2), prompt(14, 150)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.up_proj.weight[3] *= 30
            layer.mlp.down_proj.weight[:, 3] /= 30
    generator = fast_generator(model, 160, "w8a8")
    assert {x.dtype for x in generator._engine.traits.caches} == {"float16"}
    assert 1e-7 < divergence(generator.logits(tokens[:2]), model(tokens[:2]).logits) < 0.004
    mask, options = torch.arange(150) >= 11 * torch.arange(14)[:, None], {"output_logits": True}
    together = anew(generator).generate(tokens, 8, attention_mask=mask, return_dict_in_generate=True, **options)
    for row in (0, 7, 13):
        alone = anew(generator).generate(tokens[row, mask[row]], 8, return_dict_in_generate=True, **options)
        assert torch.equal(torch.cat(alone.logits), torch.stack(together.logits)[:, row])


def random_blocks(name, rows, inputs):
    """Any bytes are valid, once the float16 fields are small."""
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(rows * inputs // weights, size), dtype=np.uint8)
    fields = blocks[:, 208:] if name == "Q6_K" else blocks[:, : 2 if name.endswith("_0") else 4]
    fields.view(np.float16)[:] = random.normal(size=fields.view(np.float16).shape) * (1e-4 if "K" in name else 2e-3)
    return blocks.reshape(rows, -1)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_blocks_keep_their_values_and_their_size(name):
    blocks = random_blocks(name, 64, 512)
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    module = module_of(lambda x: x @ Constant(np.ascontiguousarray(weights.T)), (3, 512))
    executable = supple.compile(quantize_weights(module, lambda _: blocks_of(name, blocks)))
    x = np.random.default_rng(1).normal(size=(3, 512)).astype(np.float32)
    np.testing.assert_allclose(executable(x), x @ weights.T, rtol=1e-4, atol=1e-4 * np.abs(weights).max())
    assert sum(x.nbytes for x in executable.constants) < 1.05 * blocks.nbytes


def write_gguf(path, more=lambda writer: None):
    writer, vocabulary = gguf.GGUFWriter(path, "llama"), byte_tokenizer().get_vocab()
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    for name, value in {**sizes, "head_count": 4, "head_count_kv": 2, "vocab_size": 257, "eos_token_id": 256}.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get), "ab"])
    writer.add_token_merges(["a b"])
    writer.add_eot_token_id(255)
    writer.add_chat_template("{{ messages[0].content }}")
    kinds = {"token_embd": "Q8_0", "output": "Q6_K", "attn_q": "Q4_K", "attn_k": "Q5_0", "attn_v": "Q5_K"}
    for name, kind in {**kinds, "attn_output": "Q4_0", "ffn_gate": "Q5_1", "ffn_up": "Q4_1"}.items():
        rows = {"token_embd": 257, "output": 257, "attn_k": 128, "attn_v": 128}.get(name, 256)
        data, full = random_blocks(kind, rows, 256), name if rows == 257 else f"blk.0.{name}"
        writer.add_tensor(f"{full}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.add_tensor("blk.0.ffn_down.weight", np.random.default_rng(0).normal(0, 0.1, (256, 256)).astype(np.float16))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.full(256, 2, np.float32))
    more(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_file_stays_quantised(tmp_path):
    factors, tokens = np.linspace(1, 30, 32, dtype=np.float32), prompt(1, 40)
    file = write_gguf(tmp_path / "tiny model.gguf", lambda writer: writer.add_tensor("rope_freqs.weight", factors))
    generator = fast_generator(file)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype="float32")
    unscaled = model(tokens).logits
    model.model.rotary_emb.inv_freq /= torch.from_numpy(factors)
    assert not torch.allclose(unscaled, model(tokens).logits, atol=1e-2)
    assert_close(generator.logits(tokens), model(tokens).logits, rtol=1e-3, atol=1e-3)
    assert sum(x.nbytes for x in held(generator, 0)) < 1.15 * file.stat().st_size
    assert generator._engine.traits.defaults["eos_token_id"] == [256, 255]
    assert generator._compiled.text().encode_chat([{"role": "user", "content": "ab"}]) == [256]


def _other_type(writer):
    writer.add_tensor("more.weight", np.zeros((1, 84), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q2_K)


@pytest.mark.parametrize(
    ("more", "damage", "message"),
    [
        (_other_type, bytes, "more.weight is in Q2_K, and Supple reads"),
        (lambda writer: writer.add_uint16("split.count", 2), bytes, "one of several parts"),
        (lambda writer: writer.add_string("llama.rope.scaling.type", "yarn"), bytes, "scaling of its rotary"),
        (repr, lambda data: data[:-500], "cut short"),
        (repr, lambda data: data[:100], "cut short"),
        (repr, lambda data: data[:8] + b"\xff" * 16 + data[24:], "damaged"),
        (repr, lambda data: b"", "is no GGUF file"),
        (repr, lambda data: data.replace(b"ffn_up", b"ffn_xx"), "lacks the weight model.layers.0.mlp.up_proj"),
        (repr, lambda data: data.replace(b"llama", b"other"), "other is not supported"),
    ],
)
def test_a_bad_gguf_file_is_refused(more, damage, message, tmp_path):
    file = write_gguf(tmp_path / "model.gguf", more)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(supple.SuppleError, match=message):
        supple.Generator(file)
