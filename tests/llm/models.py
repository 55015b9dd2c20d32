"""Small random language models, whose weights are large enough for every layer to decide tokens."""

import copy
import warnings
from functools import cache

import tokenizers
import torch
import transformers

import supple

VOCABULARY, MAX_LENGTH = 96, 80
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {
    "llama": ({**GROUPED, "tie_word_embeddings": True}, torch.bfloat16),
    "qwen2": ({**GROUPED, **_WINDOWED}, torch.float16),
    "gemma": ({**SIZES, "num_key_value_heads": 1, "head_dim": 24, "tie_word_embeddings": False}, torch.bfloat16),
    "gpt2": ({"n_embd": 64, "n_layer": 2, "n_head": 4, "tie_word_embeddings": False}, torch.float16),
    "mixtral": ({**GROUPED, "num_hidden_layers": 1, "num_local_experts": 4}, torch.bfloat16),
}


def random_model(kind, options, dtype=torch.float32, maker=transformers.AutoModelForCausalLM):
    """In training mode, as a new model is."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    model = maker.from_config(transformers.AutoConfig.for_model(kind, **{**tokens, **options}), dtype=dtype)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape) * 0.15)
    return model


def small_llama(**options):
    return random_model("llama", {**MODELS["llama"][0], "num_hidden_layers": 1, **options}).eval()


def fast_generator(model, *args, **options):
    """A model that needs a slower way warns, and would pass every test of its tokens."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*which is slow")
        return supple.Generator(model, *args, **options)


@cache
def compiled(kind):
    """A generator, and its model in float32."""
    model = random_model(kind, *MODELS[kind])
    return fast_generator(model, MAX_LENGTH), copy.deepcopy(model).float().eval().requires_grad_(False)


def anew(generator, **options):
    """With the same code, and an empty cache."""
    return supple.Generator(generator._compiled, **options)


def prompt(*shape, seed=0):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def expected_tokens(model, tokens, new, attention_mask=None, **options):
    mask = torch.ones_like(tokens) if attention_mask is None else attention_mask
    return model.generate(tokens, attention_mask=mask, max_new_tokens=new, do_sample=False, **options)


def byte_tokenizer():
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for x in messages %}Q: {{ x.content }}{% endfor %}{% if add_generation_prompt %} A:{% endif %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
