"""Tries a small random model of every causal family in transformers, alone and in a padded batch.

A family is right if each row's logits and greedy tokens are those of the model's own `forward` on that row alone. One
that `Generator` refuses counts as neither right nor wrong. The run fails if any is wrong, or under 90% are right.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import supple
import supple.llm.compiling.build

VOCABULARY, MAX_LENGTH, LENGTHS, NEW = 96, 40, (13, 4, 8), 6
MOST_WEIGHTS, MOST_SECONDS = 30_000_000, 240
SIZES = {
    "vocab_size decoder_vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size d_model n_embd emb_dim embedding_size": 64,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff ffn_hidden_size": 96,
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size": 96,
    "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size": 32,
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank hidden_size_per_layer_input": 32,
    "num_hidden_layers num_layers decoder_layers encoder_layers num_decoder_layers num_encoder_layers": 2,
    "num_attention_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_decoder_attention_heads num_encoder_attention_heads linear_num_value_heads": 4,
    "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k": 2,
    "head_dim d_head dim_head v_head_dim linear_key_head_dim linear_value_head_dim state_size mamba_d_state": 16,
    "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_chunk_size chunk_size": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "n_group topk_group first_k_dense_replace n_groups mamba_n_groups bos_token_id decoder_start_token_id": 1,
    "mamba_n_heads mamba_num_heads num_heads": 8,
    "mamba_d_head mamba_head_dim": 16,
    "max_position_embeddings": 128,
    "sliding_window": 9,
    "pad_token_id num_kv_shared_layers": 0,
    "eos_token_id": 2,
    "is_decoder causal": True,
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
# What the sizes above leave invalid, or without a kind of layer.
EXTRAS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 9},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "dots1": {"n_shared_experts": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
}


def small_options(default: Any) -> dict[str, Any]:
    aliases, options = default.attribute_map, {}
    stated = default.to_dict()
    for names, size in SIZES.items():
        for name in names.split():
            if aliases.get(name, name) in stated:
                options.setdefault(aliases.get(name, name), size)
    if "kv_lora_rank" in stated:
        options |= {name: size for name, size in _LATENT.items() if name in stated}
    if stated.get("sliding_window", 0) is None:
        del options["sliding_window"]
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := list(dict.fromkeys(stated.get(name) or ())):
            options[name] = [kinds[0], kinds[-1]]
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            options[name] = {"model_type": part.model_type, **small_options(part)}
    return options | EXTRAS.get(default.model_type, {})


def small_model(family: str) -> transformers.PreTrainedModel:
    """Its weights are large enough for positions and masks to matter. It has no end token."""
    torch.manual_seed(0)
    default = transformers.AutoConfig.for_model(family)
    options = small_options(default)
    try:
        config = transformers.AutoConfig.for_model(family, **options)
    except (AttributeError, TypeError, ValueError):  # it derives its kinds of layers
        config = transformers.AutoConfig.for_model(family, **{k: v for k, v in options.items() if "_types" not in k})
    with torch.device("meta"):
        if (count := transformers.AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it has {count:,} weights")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, 0.15)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


def own_logits(model: transformers.PreTrainedModel, row: torch.Tensor) -> torch.Tensor:
    return model(input_ids=row[None], use_cache=False).logits[0].float()


def continued(model: transformers.PreTrainedModel, row: torch.Tensor) -> list[int]:
    for _ in range(NEW):
        row = torch.cat([row, own_logits(model, row)[-1:].argmax(1)])
    return row[-NEW:].tolist()


def verdict(family: str) -> tuple[str, str]:
    rows = [torch.randint(3, VOCABULARY, (n,), generator=torch.Generator().manual_seed(n)) for n in LENGTHS]
    try:
        model = small_model(family)
        logits, tokens = [own_logits(model, row) for row in rows], [continued(model, row) for row in rows]
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    try:
        with warnings.catch_warnings(record=True) as slow:
            warnings.simplefilter("always", RuntimeWarning)
            generator = supple.Generator(model, MAX_LENGTH)
    except supple.SuppleError as error:
        return "refused", str(error)
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    together = generator.generate(batch, NEW, attention_mask=batch != 0)[:, -NEW:].tolist()
    padded = generator.logits(batch, attention_mask=batch != 0)
    for row, expected, beside in zip(rows, logits, padded, strict=True):
        scale = expected[expected.abs() < 1e4].abs().max()
        for actual in (generator.logits(row), beside[-len(row) :]):
            if not torch.allclose(actual, expected, rtol=2e-4, atol=2e-4 * scale):
                return "wrong", f"the logits of {len(row)} tokens differ by {(actual - expected).abs().max():.2g}"
    if together != tokens or [generator.generate(row, NEW)[-NEW:].tolist() for row in rows] != tokens:
        return "wrong", "the tokens differ"
    traits = generator._engine.traits
    notes = {
        "states": traits.states,
        "a token at a time": traits.longest_piece == 1,
        "steps only with rows of its length": traits.remembers and not traits.takes_padding,
    }
    return "right", ", ".join([*(note for note, holds in notes.items() if holds), *(str(x.message) for x in slow)])


def report(family: str, pipe: Connection) -> None:
    torch.set_num_threads(1)
    try:
        pipe.send(verdict(family))
    except Exception:
        pipe.send(("wrong", traceback.format_exc().splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    pending, counts = parser.parse_args().families[::-1], Counter[str]()
    os.environ["SUPPLE_NO_CACHE"] = "1"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    processes, running = multiprocessing.get_context("fork"), {}
    while pending or running:
        while pending and len(running) < (os.cpu_count() or 1):
            family, (receiver, sender) = pending.pop(), processes.Pipe(duplex=False)
            (process := processes.Process(target=report, args=(family, sender))).start()
            sender.close()
            running[receiver] = family, process, time.monotonic()
        ready = wait(list(running), timeout=1)
        for receiver, (family, process, start) in list(running.items()):
            if receiver in ready or time.monotonic() - start > MOST_SECONDS:
                try:
                    outcome, detail = receiver.recv() if receiver in ready else ("wrong", "it took too long")
                except EOFError:
                    outcome, detail = "wrong", "the process died"
                process.kill()
                process.join()
                del running[receiver]
                counts[outcome] += 1
                detail = " ".join(detail.split())[:400]
                print(f"{family:<28}{outcome:<11}{time.monotonic() - start:4.0f} s  {detail}", flush=True)
    built = counts.total() - counts["not built"]
    print(
        f"\n{counts['right']} of the {built} that build are right, {counts['refused']} refused, {counts['wrong']} wrong"
    )
    sys.exit(bool(counts["wrong"]) or counts["right"] < 0.9 * built)


if __name__ == "__main__":
    main()
