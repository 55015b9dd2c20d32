"""Embeddings and ranks."""

import asyncio
import pickle

import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from supple.acceleration import forward
from supple.serving.app import create_app
from supple.serving.models import open_model
from tests.llm.models import SIZES, byte_tokenizer, random_model

pytestmark = pytest.mark.filterwarnings("error::supple.FallbackWarning")
TEXTS = ["a", "a much longer text, with € in it", "of middling size"]


def stored(folder, maker):
    tokenizer, sizes = byte_tokenizer(), {**SIZES, "num_hidden_layers": 1, "max_position_embeddings": 64}
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    random_model("bert", {**sizes, "vocab_size": 257, "num_labels": 1}, torch.float32, maker).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = stored(tmp_path_factory.mktemp("model"), transformers.AutoModel)
    return open_model(folder), SentenceTransformer(folder).encode(TEXTS)


def test_embeddings(embedder, serve):
    reader, expected = embedder
    create = openai.OpenAI(base_url=f"{serve(create_app(reader, 'tiny'))}/v1", api_key="none").embeddings.create
    for options in ({}, {"encoding_format": "float"}):  # the client asks for base64 by itself
        found = create(model="any", input=TEXTS, **options)
        np.testing.assert_allclose([x.embedding for x in found.data], expected, atol=1e-4)
    assert found.usage.prompt_tokens == len("".join(TEXTS).encode())
    short = np.array(create(model="any", input=TEXTS[0], dimensions=5).data[0].embedding)
    np.testing.assert_allclose(
        short, expected[0, :5] / np.linalg.norm(expected[0, :5]) * np.linalg.norm(expected[0]), 1e-3
    )
    for bad, message in (
        (["a", "b" * 65], "number 1 has 65 tokens"),
        ("", "empty"),
        ([], "at least 1"),
        ([5], "string"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            create(model="any", input=bad)


def test_a_copy_compiles_nothing_and_reads_requests_together(embedder, monkeypatch):
    monkeypatch.setattr(forward, "compile", None)
    reader, batches = pickle.loads(pickle.dumps(embedder[0])), []
    monkeypatch.setattr(reader, "compute", lambda x, compute=reader.compute: batches.append(len(x)) or compute(x))

    async def together():
        return await asyncio.gather(*(reader.read([text]) for text in TEXTS))

    np.testing.assert_allclose(np.concatenate(asyncio.run(together())), embedder[1], atol=1e-4)
    assert batches == [3]


def test_ranks(tmp_path, serve):
    folder = stored(tmp_path, transformers.AutoModelForSequenceClassification)
    scores = CrossEncoder(folder).predict([("why", text) for text in TEXTS])
    client = openai.OpenAI(base_url=f"{serve(create_app(open_model(folder), 'tiny'))}/v1", api_key="none")
    body = {"query": "why", "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2, "return_documents": True}
    assert client.post("/rerank", body=body, cast_to=object)["results"] == [
        {"index": at, "relevance_score": pytest.approx(scores[at], abs=1e-4), "document": {"text": TEXTS[at]}}
        for at in np.argsort(-scores)[:2]
    ]
