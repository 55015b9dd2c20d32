"""Generation, `accelerate` and the server on the GPU give what they give on the CPU."""

import copy

import pytest
import torch
import transformers

import supple
from tests.llm.models import byte_tokenizer, expected_tokens, prompt, random_model, small_llama
from tests.targets.gpu.support import GPU

pytestmark = pytest.mark.skipif(GPU != "cuda", reason="run by make check-cuda and make gpu-check")


@pytest.fixture(scope="module")
def model():
    return small_llama()


@pytest.fixture(scope="module")
def generators(model):
    return [supple.Generator(model, 64, target=target) for target in (None, GPU)]


def test_a_small_model_gives_the_tokens_of_the_cpu(model, generators):
    tokens, mask = prompt(2, 21), torch.arange(21) >= torch.tensor([[0], [18]])
    expected = expected_tokens(model, tokens, 6, mask.long())
    for generator in generators:
        assert torch.equal(generator.generate(tokens, 6, attention_mask=mask), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"repetition_penalty": 1.5},
        {"do_sample": True, "top_k": 0, "temperature": 1.7},
        {"do_sample": True, "top_k": 9, "min_p": 0.05},
        {"do_sample": True, "top_k": 30, "top_p": 0.8, "temperature": 3.0},
    ],
)
def test_other_ways_to_choose(generators, options):
    on_cpu, on_gpu = (generator.generate(prompt(2, 3), 6, seed=4, **options) for generator in generators)
    assert torch.equal(on_cpu, on_gpu)


def test_a_step_is_one_graph_and_sends_back_no_logits(generators, monkeypatch):
    from supple.runtime.devices import cuda

    steps, calls, call = generators[1].stream(prompt(1, 3), 9), [], cuda.call
    for _ in range(4):
        next(steps)
    monkeypatch.setattr(cuda, "call", lambda *arguments: calls.append(arguments) or call(*arguments))
    next(steps)
    names = [name for name, *_ in calls]
    assert (names.count("cuGraphLaunch"), names.count("cuLaunchKernel")) == (1, 1)  # the second takes the likeliest
    assert max(size for name, *rest in calls if name == "cuMemcpyDtoHAsync" for size in rest[2:3]) <= 24


def test_a_saved_generator_stays_on_the_gpu(generators, tmp_path):
    generators[1].save(tmp_path / "saved")
    loaded = supple.load(tmp_path / "saved")
    assert torch.equal(loaded.generate(prompt(1, 5), 3), generators[0].generate(prompt(1, 5), 3))
    assert str(loaded._engine.pool.caches.tensors[0].device) == "cuda:0"


@pytest.mark.parametrize("quantize", ["int4", "w8a8", "w4a8", "bfloat16"])
def test_narrow_weights(model, quantize):
    on_cpu, on_gpu = (supple.Generator(model, 64, quantize, target) for target in (None, GPU))
    for tokens in (prompt(1, 2), prompt(1, 19)):
        expected = on_cpu.logits(tokens)
        assert (on_gpu.logits(tokens) - expected).norm() < 0.03 * expected.norm()


def test_an_encoder_and_a_decoder():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    model = random_model("t5", sizes, maker=transformers.AutoModelForSeq2SeqLM).eval()
    found = supple.Generator(model, 48, target=GPU).generate(prompt(1, 19), 5)
    assert torch.equal(found, model.generate(prompt(1, 19), max_new_tokens=5))


@pytest.mark.filterwarnings("error::supple.FallbackWarning")
@torch.no_grad()
def test_accelerate_copies_to_a_stated_target(model):
    fast, tokens = supple.accelerate(copy.deepcopy(model), target=GPU), prompt(2, 7)
    torch.testing.assert_close(fast(tokens, use_cache=False).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(fast.generate(tokens, max_new_tokens=3), model.generate(tokens, max_new_tokens=3))
    assert fast.generate.compiled["generator"]._engine.traits.device == "cuda:0"


def test_the_server(tmp_path):
    from starlette.testclient import TestClient

    from supple.serving.app import create_app
    from supple.serving.models import open_model

    small_llama(vocab_size=len(tokenizer := byte_tokenizer())).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    request, answers = {"model": "small", "prompt": "Once upon", "max_tokens": 5, "temperature": 0}, []
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}
    extras = {}, {"response_format": schema}, {"frequency_penalty": 2, "presence_penalty": 2}, {"logprobs": 0}
    for target in (None, GPU):
        with TestClient(create_app(open_model(str(tmp_path), None, 64, target), "small", None)) as client:
            choices = [client.post("/v1/completions", json=request | x).json()["choices"][0] for x in extras]
            answers.append([(x["text"], x["logprobs"] and x["logprobs"]["tokens"]) for x in choices])
    assert answers[0] == answers[1] and answers[1][0][0] and answers[1][1][0] == '"yes"' and answers[1][3][1]
