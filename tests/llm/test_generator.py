import gc
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import supple
from tests.llm.models import (
    MAX_LENGTH,
    MODELS,
    VOCABULARY,
    compiled,
    expected_tokens,
    prompt,
    random_model,
    small_llama,
)
from tests.support import quick

LEFT_PADDED = (torch.arange(11) >= torch.tensor([[0], [4], [10]])).long()


@pytest.mark.parametrize("kind", quick(MODELS, "llama", "gpt2", "mixtral"))
def test_greedy_tokens_and_logits_are_those_of_transformers(kind, steps):
    generator, model = compiled(kind)
    for tokens, mask in ((prompt(1, 13), None), (prompt(1, 1), None), (prompt(3, 11), LEFT_PADDED)):
        expected = expected_tokens(model, tokens, 64, mask)
        assert len(expected[0, -64:].unique()) > 4, "the model is too dull to test with"
        steps.clear()
        assert torch.equal(generator.generate(tokens, max_new_tokens=64, attention_mask=mask), expected)
        assert steps[-63:] == [(len(tokens), 1)] * 63, "rows of different lengths run together"
    tokens = prompt(2, MAX_LENGTH)
    assert_close(generator.logits(tokens), model(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_row_continues_as_it_would_alone_wherever_its_padding_is():
    generator, model = compiled("llama")
    mask = torch.tensor([[1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 1, 0]], dtype=torch.bool)
    tokens = prompt(2, 6).masked_fill(~mask, -100)
    generated, logits = (
        generator.generate(tokens, 8, attention_mask=mask),
        generator.logits(tokens, attention_mask=mask),
    )
    assert torch.equal(generated[:, :6], tokens) and not logits[~mask].any()
    for row in range(2):
        alone = tokens[row, mask[row]][None]
        assert torch.equal(generated[row, 6:], expected_tokens(model, alone, 8)[0, 3:])
        assert_close(logits[row, mask[row]], model(alone).logits[0], rtol=1e-4, atol=1e-4)


def test_results_take_the_form_of_the_prompt():
    generator, model = compiled("llama")
    tokens = prompt(2, 5)
    expected = expected_tokens(model, tokens, 4)
    for given in (tokens[0].tolist(), tokens[0].numpy().astype(np.uint8)):
        result = generator.generate(given, 4)
        assert isinstance(result, np.ndarray) and result.tolist() == expected[0].tolist()
    assert list(generator.stream(tokens[:1], 4)) == expected[0, 5:].tolist()
    assert list(generator.stream(tokens, 4)) == expected[:, 5:].T.tolist()
    assert generator.logits(tokens[0]).shape == (5, VOCABULARY)
    assert torch.equal(generator.generate(tokens, 0), tokens)
    assert torch.equal(generator.generate(tokens), expected_tokens(model, tokens, MAX_LENGTH - 5))


def test_rows_end_at_the_end_of_text_and_the_model_is_neither_changed_nor_kept():
    reference, tokens = compiled("gpt2")[1], prompt(2, 5)
    endless = expected_tokens(reference, tokens, 20)
    ends = {"eos_token_id": [endless[0, 7].item(), endless[1, 12].item()], "pad_token_id": 0}
    model = random_model("gpt2", *MODELS["gpt2"])
    model.generation_config.update(**ends)
    generator = supple.Generator(model, 40)
    assert model.training and {(type(x), x.dtype) for x in model.parameters()} == {(torch.nn.Parameter, torch.float16)}
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None
    expected = expected_tokens(reference, tokens, 20, **ends)
    assert expected.shape[1] <= 13 and expected[:, -1].min() == 0
    assert torch.equal(generator.generate(tokens, 20), expected)


@pytest.mark.parametrize(
    ("tokens", "options", "kind", "message"),
    [
        ([], {}, ValueError, "the prompt is empty"),
        ([[1], [2]], {"attention_mask": [[1], [0]]}, ValueError, "row 1 is empty"),
        ([1, VOCABULARY], {}, IndexError, "token 96 is outside the vocabulary of 96"),
        ([-1], {}, IndexError, "token -1 is outside"),
        ([1.0], {}, TypeError, "must be integers"),
        ("Hello", {}, TypeError, "as a tokenizer gives, not a str"),
        ([[1], [1, 2]], {}, TypeError, "rows of one length"),
        ([[[1]]], {}, ValueError, r"not \[1, 1, 1\]"),
        ([1, 2], {"attention_mask": [1]}, ValueError, r"attention_mask is \[1\], but input_ids is \[2\]"),
        ([1, 2], {"attention_mask": [1, 2]}, ValueError, "only 0 and 1"),
        ([1, 2], {"max_new_tokens": 79}, ValueError, "2 tokens with 79 new ones does not fit in max_length=80"),
        ([1] * MAX_LENGTH, {}, ValueError, "does not fit"),
        ([1], {"max_new_tokens": -1}, ValueError, "max_new_tokens must be at least 0"),
        ([1], {"max_new_tokens": 2.0}, TypeError, "max_new_tokens must be an integer"),
        ([1], {"do_sample": "no"}, TypeError, "do_sample"),
        ([1], {"temperature": 0}, ValueError, "temperature must be positive"),
        ([1], {"temperature": float("nan")}, ValueError, "temperature must be positive"),
        ([1], {"temperature": "1"}, TypeError, "temperature must be a number"),
        ([1], {"top_k": -1}, ValueError, "top_k must be at least 0"),
        ([1], {"top_p": 0}, ValueError, "top_p must be above 0"),
        ([1], {"top_p": 1.5}, ValueError, "top_p must be above 0"),
        ([1], {"min_p": 2}, ValueError, "min_p must be from 0 to 1"),
        ([1], {"beams": 2}, TypeError, "beams is no setting"),
        ([1], {"typical_p": 0.5}, NotImplementedError, "does not honour typical_p"),
        ([1], {"generation_config": {"guidance_scale": 3}}, NotImplementedError, "does not honour guidance_scale"),
        ([1], {"num_beams": 2, "do_sample": True}, NotImplementedError, "do_sample together with num_beams"),
        ([1], {"num_return_sequences": 2}, ValueError, "needs do_sample=True, or as many beams"),
        ([1], {"forced_bos_token_id": 96}, IndexError, "forced_bos_token_id has the token 96"),
        ([1], {"stop_strings": "a"}, ValueError, "only chat honours it"),
        ([1], {"language": "en"}, ValueError, "are for Whisper"),
        ([1], {"decoder_input_ids": [1]}, TypeError, "is for a model with an encoder"),
        ([1], {"num_beams": 10**6}, ValueError, "needs a cache of"),
        ([1], {"seed": -1}, ValueError, "seed must be at least 0"),
    ],
)
def test_bad_requests_are_refused_before_any_work(tokens, options, kind, message, steps):
    generator = compiled("llama")[0]
    for method in (generator.generate, generator.stream):
        with pytest.raises(supple.SuppleError, match=message) as raised:
            method(tokens, **options)
        assert isinstance(raised.value, kind) and not steps


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "expected a language model .* not a Linear"),
        (lambda: small_llama().model, {}, "not a LlamaModel"),
        (lambda: small_llama().to("meta"), {}, "weights on meta"),
        (small_llama, {"target": "cuda -arch=sm_70"}, "too old"),
        (small_llama, {"cache_tokens": 0}, "cache_tokens must be at least 1"),
        (small_llama, {"quantize": "int3"}, 'quantize must be "int8", "int4"'),
        (small_llama, {"max_length": 0}, "max_length must be at least 1"),
        (small_llama, {"max_length": 5000}, "more than the model's 2048 positions"),
    ],
)
def test_bad_models_and_options_are_refused(make, options, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.Generator(make(), **options)
