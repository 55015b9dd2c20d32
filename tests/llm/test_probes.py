"""Models whose positions or masks are not the usual ones: each row gives what it gives alone, without any cache."""

from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import supple
from conformance.language_models import small_model
from tests.llm.models import GROUPED, expected_tokens, fast_generator, prompt, random_model, small_llama
from tests.support import quick

PAD, POISON = 1, 95
_BERT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_BART = {"d_model": 32, "decoder_ffn_dim": 48, "encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2}
_COMMON = {"pad_token_id": PAD, "max_position_embeddings": 32, "tie_word_embeddings": False, "is_decoder": True}
MASK = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7, [1, 1, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0, 1, 1]], dtype=torch.bool)


@cache
def compiled(kind):
    """BART takes no positions, and counts padding. RoBERTa's start after its pad token, which has none."""
    model = random_model(kind, {**_COMMON, **(_BART if kind == "bart" else _BERT)}).eval().requires_grad_(False)
    model.get_input_embeddings().weight[POISON] = torch.nan
    model.get_output_embeddings().weight[POISON] = 0
    model.generation_config.forced_eos_token_id = None
    return fast_generator(model), model


def alone(model, row, new):
    for _ in range(new):
        row = torch.cat([row, model(row[None], use_cache=False).logits[0, -1:].argmax(1)])
    return row


@pytest.mark.parametrize("kind", ["bart", "roberta"])
@pytest.mark.long
def test_each_row_is_what_it_is_alone(kind):
    (generator, model), tokens = compiled(kind), prompt(4, 7) % POISON
    tokens[1, 2] = tokens[3, 6] = PAD
    logits, generated = (
        generator.logits(tokens, attention_mask=MASK),
        generator.generate(tokens, 6, attention_mask=MASK),
    )
    assert not logits[~MASK].any()
    for at, mask in enumerate(MASK):
        assert_close(logits[at, mask], model(tokens[at, mask][None]).logits[0], rtol=1e-4, atol=1e-4)
        assert generated[at, 7:].tolist() == alone(model, tokens[at, mask], 6)[-6:].tolist()


def test_the_length_ends_with_the_table_of_positions():
    generator, model = compiled("roberta")
    tokens = prompt(28) % (POISON - 2) + 2
    assert (generator.max_length, compiled("bart")[0].max_length) == (30, 32)
    assert torch.equal(generator.generate(tokens), alone(model, tokens, 2))


def test_sampling_from_nan_is_an_error_that_leaves_the_generator_usable():
    generator, model = compiled("bart")
    with pytest.raises(supple.SuppleError, match="logits hold NaN"):
        generator.generate([[3, 4, 5], [3, 4, POISON]], 2, do_sample=True)
    tokens = torch.tensor([3, 4, 6])
    assert torch.equal(generator.generate(tokens.expand(2, -1), 3)[1], alone(model, tokens, 3))


def test_a_model_that_attends_to_later_tokens_is_refused():
    with pytest.raises(supple.SuppleError, match=r"BertLMHeadModel.*not causal"):
        supple.Generator(random_model("bert", {**_BERT, "num_hidden_layers": 2}), 16)


def assert_rows_are_as_alone(generator, model, lengths=(13, 1, 8), new=12):
    rows = [prompt(length, seed=length) % (POISON - 2) + 2 for length in lengths]
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    generated = generator.generate(batch, new, attention_mask=batch != 0)
    assert generated[:, -new:].tolist() == [alone(model, row, new)[-new:].tolist() for row in rows]
    assert_close(generator.logits(rows[0]), model(rows[0][None]).logits[0], rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_a_row_that_outgrows_short_rope_is_computed_again():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    options = {"rope_parameters": rope, "original_max_position_embeddings": 16, "max_position_embeddings": 64}
    model = random_model("phi3", {**_BERT, **options}).eval()
    generator = fast_generator(model)
    assert generator.max_length == 64
    generator._engine.traits = replace(generator._engine.traits, longest_piece=5)
    assert_rows_are_as_alone(generator, model, (30, 13, 2))


_RECURRENT = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "head_dim": 16}
_STATEFUL = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 8},
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {**GROUPED, **_RECURRENT, "layer_types": ["linear_attention", "full_attention"]},
}


@pytest.mark.parametrize("kind", quick(_STATEFUL, "mamba"))
def test_states_follow_their_rows_and_beams(kind):
    model = random_model(kind, {**_STATEFUL[kind], "tie_word_embeddings": False}).eval()
    generator, tokens = fast_generator(model, 32), prompt(2, 5)
    assert_rows_are_as_alone(generator, model)
    assert torch.equal(generator.generate(tokens, 8, num_beams=3), expected_tokens(model, tokens, 8, num_beams=3))


@pytest.mark.long
def test_positions_that_count_padding_keep_rows_apart_even_if_they_are_rotary():
    class NoPositions(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **options):
            return super().forward(input_ids, attention_mask, **options)

    model = small_llama(tie_word_embeddings=False, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    model.__class__ = NoPositions
    assert_rows_are_as_alone(fast_generator(model, 32), model)
    assert model.model.rotary_emb.rope_type == "dynamic"


@pytest.mark.long
def test_a_window_that_no_mask_applies_forgets_nothing():
    model = small_llama(tie_word_embeddings=False, sliding_window=8)
    assert_rows_are_as_alone(fast_generator(model, 32), model)


def test_a_model_without_a_cache_gets_its_whole_row():
    model = random_model("openai-gpt", {"n_embd": 32, "n_layer": 1, "n_head": 2, "tie_word_embeddings": False}).eval()
    with pytest.warns(RuntimeWarning, match="computes its whole row for each token"):
        generator = supple.Generator(model, 32)
    assert_rows_are_as_alone(generator, model)


@pytest.mark.long
def test_an_adapter_is_part_of_its_model():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, tokens = peft.get_peft_model(small_llama(), config).eval(), prompt(1, 9)
    logits = fast_generator(model, 32).logits(tokens)
    assert_close(logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
    with model.disable_adapter():
        assert (logits - model(tokens).logits).abs().max() > 0.1
    prefixed = peft.get_peft_model(small_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(supple.SuppleError, match="PROMPT_TUNING adapter works outside"):
        supple.Generator(prefixed)


@pytest.mark.long
def test_steps_that_differ_from_the_whole_row_at_only_some_tokens_are_not_used():
    with pytest.raises(supple.SuppleError, match="its logits change when tokens come one after another"):
        supple.Generator(small_model("zamba2"), 48)
