"""Each setting gives the tokens that it gives in transformers."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

import supple
from tests.llm.models import compiled, expected_tokens, prompt

ENDS = {"eos_token_id": [7, 19, 33, 41, 58, 64, 85], "pad_token_id": 3}
SETTINGS = [
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.5, "no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 1},
    {"encoder_no_repeat_ngram_size": 1},
    {"min_new_tokens": 12, **ENDS},
    {"min_length": 17, **ENDS},
    {"suppress_tokens": [*range(40), 500], "begin_suppress_tokens": list(range(40, 80))},
    {"bad_words_ids": [[token] for token in range(30)] + [[a, b] for a in range(30, 96) for b in range(30, 96, 2)]},
    {"sequence_bias": [[[5], 4.0], [[5, 9], 30.0]]},
    {"forced_eos_token_id": 9},
]
BEAMS = [
    {},
    {"num_return_sequences": 3, **ENDS},
    {"length_penalty": 2.0, "early_stopping": True, **ENDS},
    {"length_penalty": 0.4, "early_stopping": "never", **ENDS},
    {"length_penalty": -1.0, "eos_token_id": 19, "pad_token_id": 0},
    {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 6, "renormalize_logits": True, **ENDS},
    {"forced_eos_token_id": 7, **ENDS},
]


@pytest.mark.parametrize("options", [*SETTINGS, *({"num_beams": 4, **x} for x in BEAMS)], ids=lambda x: ",".join(x))
def test_a_setting(options):
    (generator, model), tokens = compiled("llama"), prompt(4, 6)
    expected = expected_tokens(model, tokens, 20, **options)
    assert not torch.equal(expected, expected_tokens(model, tokens, 20, **{x: ENDS[x] for x in ENDS if x in options}))
    assert torch.equal(generator.generate(tokens, 20, **options), expected)
    config = transformers.GenerationConfig(max_new_tokens=20, **options)
    assert torch.equal(generator.generate(tokens, generation_config=config), expected)


def test_the_defaults_are_the_models_but_for_sampling():
    (generator, model), tokens = compiled("llama"), prompt(2, 6)
    defaults = {"do_sample": True, "temperature": 50.0, "repetition_penalty": 1.6, "max_new_tokens": 500}
    own = supple.Generator(replace(generator._compiled, traits=replace(generator._compiled.traits, defaults=defaults)))
    assert torch.equal(own.generate(tokens), expected_tokens(model, tokens, 74, repetition_penalty=1.6))
    assert torch.equal(own.generate(tokens, 9, repetition_penalty=None), expected_tokens(model, tokens, 9))
    assert own.generate(tokens, max_length=10).shape == (2, 10)
    hot = generator.generate(tokens, 9, do_sample=True, seed=0, temperature=50.0, repetition_penalty=1.6)
    assert torch.equal(own.generate(tokens, 9, do_sample=True, seed=0), hot)


@pytest.mark.parametrize("beams", [1, 3])
def test_scores_and_log_probabilities(beams):
    (generator, model), tokens = compiled("llama"), prompt(2, 6)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "num_beams": beams}
    found = generator.generate(tokens, 5, repetition_penalty=1.3, **options)
    expected = expected_tokens(model, tokens, 5, repetition_penalty=1.3, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close((found.scores, found.logits), (expected.scores, expected.logits), rtol=1e-4, atol=1e-4)
    assert_close(found.beam_indices, getattr(expected, "beam_indices", None))
    chosen = model(found.sequences).logits[:, 5:-1].log_softmax(2).gather(2, found.sequences[:, 6:, None])
    assert_close(found.logprobs, chosen[..., 0], rtol=1e-4, atol=1e-4)
    assert_close(found.sequences_scores, getattr(expected, "sequences_scores", None), rtol=1e-4, atol=1e-4)
