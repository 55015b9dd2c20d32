"""Models with an encoder."""

from functools import cache

import pytest
import torch
import transformers
from torch.testing import assert_close

import supple
from tests.llm.models import expected_tokens, fast_generator, prompt, random_model
from tests.support import quick

_TOKENS = {"decoder_start_token_id": 2, "eos_token_id": 1, "pad_token_id": 0, "tie_word_embeddings": False}
_LAYERS = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
           (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))}  # fmt: skip
_MODELS = {
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2},
    "bart": {**_LAYERS, "d_model": 32, "max_position_embeddings": 40, "forced_eos_token_id": 1},
    "whisper": {**_LAYERS, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 40},
}
_SPEECH = {
    "lang_to_id": {"<|en|>": 80, "<|fr|>": 81, "<|de|>": 82},
    "task_to_id": {"transcribe": 83, "translate": 84},
    "no_timestamps_token_id": 95,
    "is_multilingual": True,
    "begin_suppress_tokens": [1, 5],
    "suppress_tokens": [0, 2, *range(80, 96)],
}


@cache
def compiled(kind):
    maker = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForSeq2SeqLM
    model = random_model(kind, {**_TOKENS, **_MODELS[kind]}, maker=maker).eval().requires_grad_(False)
    extra = {"whisper": _SPEECH, "bart": {"forced_bos_token_id": 4, "num_beams": 2, "no_repeat_ngram_size": 2}}
    model.generation_config._from_model_config = False
    vars(model.generation_config).update(extra.get(kind, {}))
    return fast_generator(model, 40), model


@pytest.mark.parametrize("kind", quick(["t5", "bart"], "t5"))
@pytest.mark.parametrize("options", [{}, {"num_beams": 4, "repetition_penalty": 1.5, "min_length": 9}], ids=str)
def test_tokens_are_those_of_transformers(kind, options, steps):
    (generator, model), tokens = compiled(kind), prompt(3, 19)
    mask = torch.arange(19) < torch.tensor([[19], [1], [7]])
    expected = expected_tokens(model, tokens, 20, mask, **options)
    assert torch.equal(generator.generate(tokens, 20, attention_mask=mask, **options), expected)
    assert max(rows for rows, _ in steps) >= 3, "sources of different lengths run together"
    assert generator._engine._sources.held == 0


@pytest.mark.parametrize("kind", quick(["t5", "bart"], "t5"))
def test_the_decoder_may_have_a_prompt(kind):
    (generator, model), tokens, given = compiled(kind), prompt(2, 9), prompt(2, 12, seed=1)
    expected = expected_tokens(model, tokens, 6, decoder_input_ids=given)
    assert torch.equal(generator.generate(tokens, 6, decoder_input_ids=given), expected)
    logits = model(tokens, decoder_input_ids=given).logits
    assert_close(generator.logits(tokens, decoder_input_ids=given), logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"language": "french"}, {"task": "translate"}, {"language": ["de", "<|en|>", "fr"], "num_beams": 3}],
    ids=str,
)
def test_whisper_opens_with_its_language_and_task(options):
    generator, model = compiled("whisper")
    features = 3 * torch.randn(3, 8, 40, generator=torch.Generator().manual_seed(0))
    expected = model.generate(features, max_new_tokens=15, **options)
    assert torch.equal(generator.generate(input_features=features, max_new_tokens=15, **options), expected)
    whole = model.generate(features, max_new_tokens=15, return_dict_in_generate=True, **options).sequences
    assert torch.equal(generator.generate(features, 15, return_dict_in_generate=True, **options).sequences, whole)


@pytest.mark.parametrize(
    ("kind", "given", "options", "message"),
    [
        ("t5", [1] * 41, {}, "41 tokens does not fit the encoder's 40"),
        ("t5", [[1], [2]], {"decoder_input_ids": [3]}, "decoder_input_ids has 1 rows"),
        ("whisper", torch.zeros(8, 80), {}, r"floats of the shape \[8, 40\]"),
        ("whisper", torch.zeros(8, 40), {"language": "klingon"}, "does not know the language 'klingon'"),
        ("whisper", torch.zeros(8, 40), {"task": "sing"}, "task must be 'transcribe' or 'translate'"),
        ("whisper", torch.zeros(8, 40), {"return_timestamps": True}, "does not honour return_timestamps"),
    ],
)
def test_bad_requests_are_refused_before_any_work(kind, given, options, message, steps):
    with pytest.raises(supple.SuppleError, match=message):
        compiled(kind)[0].stream(given, **options)
    assert not steps
