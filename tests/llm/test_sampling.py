import pytest
import torch
import transformers

from tests.llm.models import VOCABULARY, compiled, expected_tokens, prompt

ROWS, CALLS = 200, 15


def intended(logits, temperature=1.0, top_k=VOCABULARY, top_p=1.0, min_p=0.0):
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        logits = warper(None, logits)
    return logits[0].double().softmax(-1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 7},
        {"top_p": 0.8},
        {"temperature": 2.5, "min_p": 0.3},
        {"temperature": 1.7, "top_k": 30, "top_p": 0.6},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_samples(options):
    (generator, model), tokens = compiled("llama"), prompt(1, 3)
    wanted = intended(model(tokens).logits[:, -1], **options) * ROWS * CALLS
    batch = tokens.expand(ROWS, -1)
    drawn = torch.cat([generator.generate(batch, 1, do_sample=True, seed=n, **options)[:, -1] for n in range(CALLS)])
    counts = drawn.bincount(minlength=VOCABULARY).double()
    assert not counts[wanted == 0].any()
    # Pearson's test, with the rare tokens as one class.
    common, rare = wanted >= 5, (wanted > 0) & (wanted < 5)
    classes = [torch.cat([x[common], x[rare].sum()[None]] if rare.any() else [x[common]]) for x in (counts, wanted)]
    statistic = ((classes[0] - classes[1]) ** 2 / classes[1]).sum()
    assert len(classes[0]) > 3
    assert torch.special.gammaincc(torch.tensor((len(classes[0]) - 1) / 2).double(), statistic / 2) > 1e-3


def test_a_seed_fixes_the_tokens():
    generator = compiled("llama")[0]
    first, again, other, *unseeded = (
        generator.generate(prompt(2, 3), 30, do_sample=True, top_k=1000, seed=seed).tolist()
        for seed in (1, 1, 2, None, None)
    )
    assert first == again != other and unseeded[0] != unseeded[1]


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-9}, {"temperature": 1e-300}], ids=str)
def test_the_narrowest_sampling_is_greedy(options):
    (generator, model), tokens = compiled("llama"), prompt(2, 3)
    assert torch.equal(generator.generate(tokens, 20, do_sample=True, **options), expected_tokens(model, tokens, 20))
