import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import supple
from supple.llm import session
from tests.llm.models import MAX_LENGTH, MODELS, VOCABULARY, compiled, expected_tokens, prompt, random_model

LEFT_PADDED = (torch.arange(11) >= torch.tensor([[0], [4], [10]])).long()


@pytest.fixture
def steps(monkeypatch):
    """The number of positions in each native call."""
    counts, step = [], session.Session.step
    monkeypatch.setattr(session.Session, "step", lambda *args: (counts.append(args[2].shape[1]), step(*args))[1])
    return counts


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_tokens_and_logits_are_those_of_transformers(kind, steps):
    generator, model = compiled(kind)
    for tokens, mask in ((prompt(1, 13), None), (prompt(1, 1), None), (prompt(3, 11), LEFT_PADDED)):
        expected = expected_tokens(model, tokens, 64, mask)
        assert len(expected[0, -64:].unique()) > 4, "the model is too dull to test with"
        steps.clear()
        assert torch.equal(generator.generate(tokens, max_new_tokens=64, attention_mask=mask), expected)
        assert len(steps) == 64, "padded rows run as one batch"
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


def test_a_chat_computes_only_what_is_new(steps):
    generator, model = compiled("llama")
    history = generator.generate(prompt(1, 20, seed=1), 5)
    longer = torch.cat([history, prompt(1, 6)], 1)
    edited = torch.cat([longer[:, :10], longer[:, 10:] % (VOCABULARY - 1) + 1], 1)
    for tokens, computed in ((longer, 7), (longer, 1), (edited, 21), (edited[:, :4], 1)):
        steps.clear()
        assert torch.equal(generator.generate(tokens, 3), expected_tokens(model, tokens, 3))
        assert steps == [computed, 1, 1]


def test_equal_tokens_under_another_mask_share_no_cache():
    generator, model = compiled("llama")
    tokens = prompt(3, 11) * LEFT_PADDED
    for mask in (LEFT_PADDED, None, LEFT_PADDED):
        assert torch.equal(generator.generate(tokens, 4, attention_mask=mask), expected_tokens(model, tokens, 4, mask))


def test_a_long_prompt_goes_in_chunks(steps, monkeypatch):
    generator, model = compiled("llama")
    monkeypatch.setattr(session, "CHUNK", 4)
    tokens = prompt(3, 11, seed=2)
    generated = generator.generate(tokens, 2, attention_mask=LEFT_PADDED)
    assert torch.equal(generated, expected_tokens(model, tokens, 2, LEFT_PADDED)) and steps == [4, 4, 3, 1]
    assert_close(generator.logits(tokens), model(tokens).logits, rtol=1e-4, atol=1e-4)


def test_streams_may_be_interleaved_and_abandoned():
    generator, model = compiled("llama")
    prompts = [prompt(1, 6, seed=seed) for seed in (3, 4)]
    expected = [expected_tokens(model, tokens, 9)[0, 6:].tolist() for tokens in prompts]
    first, second = (generator.stream(tokens, 9) for tokens in prompts)
    assert [(next(first), next(second)) for _ in range(4)] == list(zip(*expected, strict=True))[:4]
    del first
    for tokens, new in zip(prompts, expected, strict=True):
        assert list(generator.stream(tokens, 9)) == new
    assert list(second) == expected[1][4:]


def test_threads_share_a_generator():
    generator, model = compiled("llama")
    prompts = [prompt(1, 4 + seed, seed=seed % 2) for seed in range(4)]
    expected = [expected_tokens(model, tokens, 20).tolist() for tokens in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda tokens: generator.generate(tokens, 20).tolist(), prompts * 3)) == expected * 3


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


def test_int8_weights_stay_close():
    model, tokens = random_model("llama", *MODELS["llama"]), prompt(2, 40)
    generator = supple.Generator(model, MAX_LENGTH, quantize="int8")
    logs, expected = generator.logits(tokens).log_softmax(-1), compiled("llama")[1](tokens).logits.log_softmax(-1)
    assert 1e-6 < (expected.exp() * (expected - logs)).sum(-1).mean() < 0.01
    generated = generator.generate(tokens[:1, :5], 20)
    assert torch.equal(generator.logits(generated).argmax(-1)[:, 4:-1], generated[:, 5:])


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
        ([1], {"seed": -1}, ValueError, "seed must be at least 0"),
    ],
)
def test_bad_requests_are_refused_before_any_work(tokens, options, kind, message, steps):
    generator = compiled("llama")[0]
    for method in (generator.generate, generator.stream):
        with pytest.raises(supple.SuppleError, match=message) as raised:
            method(tokens, **options)
        assert isinstance(raised.value, kind) and not steps


def _llama(**options):
    return random_model("llama", {**MODELS["llama"][0], "num_hidden_layers": 1, **options})


def _t5():
    sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "expected a causal language model .* not a Linear"),
        (lambda: _llama().model, {}, "not a LlamaModel"),
        (_t5, {}, "has an encoder"),
        (lambda: random_model("mamba", {"hidden_size": 8, "num_hidden_layers": 1}), {}, "linear_attention layers"),
        (lambda: _llama().to("meta"), {}, "weights on meta"),
        (
            lambda: _llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            {},
            "cannot compile LlamaForCausalLM",
        ),
        (_llama, {"quantize": "int3"}, 'quantize must be "int8", "int4"'),
        (_llama, {"max_length": 0}, "max_length must be at least 1"),
        (_llama, {"max_length": 5000}, "more than the model's 2048 positions"),
    ],
)
def test_bad_models_and_options_are_refused(make, options, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.Generator(make(), **options)
