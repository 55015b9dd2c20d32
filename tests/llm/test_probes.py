"""Models whose positions or masks are not the usual ones: each row gives what it gives alone, without any cache."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

import supple
from tests.llm.models import prompt, random_model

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
    return supple.Generator(model), model


def alone(model, row, new):
    for _ in range(new):
        row = torch.cat([row, model(row[None], use_cache=False).logits[0, -1:].argmax(1)])
    return row


@pytest.mark.parametrize("kind", ["bart", "roberta"])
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


def test_long_rope_runs_up_to_where_its_frequencies_change():
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    options = {"rope_parameters": rope, "original_max_position_embeddings": 16, "max_position_embeddings": 64}
    model, tokens = random_model("phi3", {**_BERT, **options}).eval(), prompt(1, 16)
    with pytest.raises(supple.SuppleError, match=r"long-rope.*at most 16"):
        supple.Generator(model, 17)
    generator = supple.Generator(model)
    assert generator.max_length == 16
    assert_close(generator.logits(tokens), model(tokens).logits, rtol=1e-4, atol=1e-4)
