import copy
import inspect

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import supple
from supple.acceleration import forward, padding
from supple.frontends.torch import dirty_pages
from tests.llm.models import SIZES, byte_tokenizer, prompt, random_model, small_llama

pytestmark = pytest.mark.filterwarnings("error::supple.FallbackWarning")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def calls(monkeypatch):
    """For each compilation, the shape of the first argument of each of its calls."""
    shapes, compile = [], forward.compile

    def compiling(*args, **options):
        executable, own = compile(*args, **options), []
        shapes.append(own)

        def call(*tensors):
            own.append(tuple(tensors[0].shape))
            return executable(*tensors)

        call.state, call.program = executable.state, executable.program
        return call

    monkeypatch.setattr(forward, "compile", compiling)
    return shapes


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 256), nn.Dropout(), nn.Linear(256, 4)).eval()


def eager(model, *args, **kwargs):
    return type(model).forward(model, *args, **kwargs)


def test_one_compilation_serves_every_size_and_shows_progress(calls, capsys):
    model = mlp()
    assert supple.accelerate(model) is supple.accelerate(model) is model
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    for rows in (1, 7, 300):
        assert_close(model(x := torch.randn(rows, 128)), eager(model, x), **CLOSE)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.randn(2, 5))
    assert len(calls) == 1 and "compiling Sequential.forward" in capsys.readouterr().err
    other = copy.deepcopy(model)
    other[2].bias.data += 1
    assert_close(other(x), model(x) + 1, **CLOSE)


def _step(model):
    model.train()(torch.randn(3, 128)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1, fused=True).step()
    model.eval()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict({k: x * 2 for k, x in model.state_dict().items()}),
    "optimiser": _step,
    "data": lambda model: model[0].weight.data.mul_(2),
    "to": lambda model: model.to(torch.bfloat16).to(torch.float32),
    "layer": lambda model: model.__setitem__(1, nn.ReLU().eval()),
}


@pytest.mark.parametrize(("change", "is_watched"), [*((x, True) for x in CHANGES), ("data", False)])
def test_no_change_is_ignored(change, is_watched, calls, monkeypatch):
    if not is_watched:
        monkeypatch.setattr(dirty_pages._process, "open", lambda: None)
    model, x = supple.accelerate(mlp()), torch.randn(5, 128)
    before = model(x)
    model.train().eval()(x)
    CHANGES[change](model)
    assert_close(model(x), eager(model, x), rtol=1e-5, atol=1e-5)
    assert not torch.allclose(model(x), before, atol=1e-4) and len(calls) == 2


def test_training_and_hooks_run_in_pytorch(calls):
    model, x, seen = supple.accelerate(mlp()), torch.randn(5, 128), []
    model(x)
    assert not torch.equal(model.train()(x), model(x))
    model.eval()[0].register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(supple.FallbackWarning, match="has a forward hook"):
        model(x), model(x)
    assert seen == [1, 1] and calls == [[(5, 128)]]


def test_gradients_are_there_in_evaluation_mode(calls):
    model, x = supple.accelerate(mlp()), torch.randn(5, 128, requires_grad=True)
    sources = [x, *model.parameters()]
    found, expected = (torch.autograd.grad(y.square().sum(), sources) for y in (model(x), eager(model, x)))
    assert_close(found, expected, **CLOSE)
    assert calls == [[(5, 128)]]


class Scaling(nn.Module):
    def __init__(self, is_random=False):
        super().__init__()
        self.linear, self.scale, self.is_random = nn.Linear(4, 4), 2.0, is_random

    def forward(self, x, kept=None):
        y = nn.functional.dropout(self.linear(x.mul_(3)), training=self.training or self.is_random) * self.scale
        if kept is not None:
            kept.append(y)
        return y


def test_gradients_are_those_of_the_call_whatever_changes_before_backward():
    reference = Scaling().eval()
    models = supple.accelerate(copy.deepcopy(reference)), reference
    for model in models:
        y = model(x := torch.ones(3, 4))
        model.train().scale = 5.0
        if model is not reference:  # which would refuse a gradient
            x.zero_()
        y.sum().backward()
        assert model.training and model.scale == 5
    assert_close(*(model.linear.weight.grad for model in models))


def test_random_numbers_are_not_drawn_again_for_gradients(calls):
    model = supple.accelerate(Scaling(is_random=True).eval())
    with pytest.warns(supple.FallbackWarning, match="draws random numbers while gradients are on"):
        (y := model(torch.ones(9, 4))).sum().backward()
    assert_close(model.linear.bias.grad, (y != 0).sum(0) * 4.0)
    with torch.no_grad():
        model(torch.ones(5, 4))
    assert calls == [[(5, 4)]]


def test_a_list_that_the_model_changes_is_the_callers():
    model = supple.accelerate(Scaling().eval())
    with pytest.warns(supple.FallbackWarning, match="changes a list or a dict that it is given"):
        for kept in ([], []):
            assert model(torch.ones(3, 4), kept) is kept[0]


def test_transforms_run_in_pytorch():
    def derivatives(model):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent
        return tangent, torch.func.grad(lambda x: model(x).sum())(x), torch.vmap(model)(x[None])

    x = torch.randn(3, 128)
    with pytest.warns(supple.FallbackWarning, match="under torch.func or forward-mode gradients"):
        assert_close(derivatives(supple.accelerate(mlp())), derivatives(mlp()))


class Branching(nn.Module):
    def forward(self, x, scale=1):
        return x * scale if x.shape[0] > 4 else x.cumsum(0).numpy().tolist() if scale == 0 else -x


def test_other_branches_are_compiled_and_what_cannot_be_runs_in_pytorch(calls):
    model = supple.accelerate(Branching().eval())
    for rows, scale in ((2, 3), (9, 3), (3, 3), (9, 2)):
        assert_close(model(x := torch.randn(rows), scale=scale), eager(model, x, scale))
    assert len(calls) == 3
    with pytest.warns(supple.FallbackWarning, match=r"Branching\.forward runs in PyTorch"):
        assert model(torch.ones(2), 0) == model(torch.ones(2), 0) == [1, 2]
    with pytest.raises(supple.SuppleError, match=r"takes an nn\.Module or a pipeline, not a str"):
        supple.accelerate("bert")


def bert(maker=transformers.AutoModel):
    return random_model("bert", {**SIZES, "num_hidden_layers": 1}, maker=maker).eval()


@torch.no_grad()
def test_padding_costs_nothing_on_the_side_where_it_changes_nothing(calls):
    model, tokens = supple.accelerate(bert()), prompt(4, 90)
    model(tokens[:1, :1], attention_mask=torch.ones(1, 1, dtype=torch.int64))
    mask = (torch.arange(90) < torch.tensor([[5], [80], [6], [5]])).long()
    for own in (mask, mask.flip(1)):
        found, expected = model(tokens, attention_mask=own), eager(model, tokens, attention_mask=own)
        assert type(found) is type(expected)
        assert_close(found.last_hidden_state[own > 0], expected.last_hidden_state[own > 0], **CLOSE)
        assert_close(found.pooler_output, expected.pooler_output, **CLOSE)
    assert calls == [[(1, 1), (1, 80), (3, 6), (4, 90)]]


class Texts(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(96, 8, padding_idx=0)

    def forward(self, input_ids, attention_mask, other_ids=None):
        if other_ids is None:
            return self.table(input_ids).sum(1)
        return self.table(other_ids) + (self.table(input_ids) * attention_mask[..., None]).sum(1, True)


@torch.no_grad()
def test_what_lies_under_the_mask_is_kept_if_it_counts():
    model, mask = supple.accelerate(Texts().eval()), (torch.arange(8) < torch.tensor([[3], [5]])).long()
    for args in ((prompt(2, 8), mask), (prompt(2, 8), mask, prompt(2, 8, seed=1))):
        assert_close(model(*args), eager(model, *args), **CLOSE)


def test_rows_are_grouped_for_the_fewest_tokens():
    assert padding._groups(torch.tensor([50, 10, 51, 12, 200, 11]).numpy()) == [[4], [0, 2], [1, 5, 3]]


@torch.no_grad()
@pytest.mark.long
def test_adapters_are_followed(calls):
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model, tokens = peft.get_peft_model(bert(), config).eval(), prompt(2, 6)
    adapted, plain = model(tokens)[0], bert()(tokens)[0]
    assert_close(supple.accelerate(model)(tokens)[0], adapted, **CLOSE)
    with model.disable_adapter():
        assert_close(model(tokens)[0], plain, **CLOSE)
    assert_close(model.merge_and_unload()(tokens)[0], adapted, **CLOSE)
    assert len(calls) == 3 and not torch.allclose(adapted, plain, atol=1e-2)


def test_generate_goes_through_the_engine_with_the_defaults_of_transformers():
    model, tokenizer = small_llama(vocab_size=256, tie_word_embeddings=False), byte_tokenizer()
    reference, tokens = copy.deepcopy(model), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    pipelines = [transformers.pipeline("text-generation", x, tokenizer=tokenizer) for x in (model, reference)]
    supple.accelerate(pipelines[0])
    assert pipelines[0]("Why?", do_sample=False) == pipelines[1]("Why?", do_sample=False)
    generator = model.generate.compiled["generator"]
    for own in (model, reference):
        own.generation_config = transformers.GenerationConfig(pad_token_id=0, repetition_penalty=1.5)
    assert torch.equal(model.generate(tokens), reference.generate(tokens))
    padded = torch.tensor([[0, 0, 0, 6], [7, 8, 9, 10]])
    for options in ({"forced_bos_token_id": 3}, {"min_length": 6, "eos_token_id": list(range(1, 250))}):
        assert torch.equal(model.generate(padded, **options), reference.generate(padded, **options))
    options = {"num_beams": 2, "max_length": 9, "return_dict_in_generate": True, "output_scores": True}
    found, expected = model.generate(input_ids=tokens, **options), reference.generate(input_ids=tokens, **options)
    assert type(found) is type(expected)
    assert_close(dict(found), {name: expected[name] for name in found}, **CLOSE)
    draws = [(torch.manual_seed(seed), model.generate(tokens, do_sample=True))[1].tolist() for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    streamers = [transformers.TextIteratorStreamer(tokenizer) for _ in range(2)]
    model.generate(tokens[1:], streamer=streamers[0]), reference.generate(tokens[1:], streamer=streamers[1])
    assert list(streamers[0]) == list(streamers[1])
    stopping = {"stopping_criteria": [lambda tokens, scores: torch.full((2,), tokens.shape[1] > 6)]}
    with pytest.warns(supple.FallbackWarning, match="does not honour stopping_criteria"):
        assert torch.equal(model.generate(tokens, **stopping), reference.generate(tokens, **stopping))
    assert model.generate.compiled["generator"] is generator
