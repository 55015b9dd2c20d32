"""Embeds a dataset of texts on two workers of a Ray cluster."""

import sys

import ray

from supple.ray import map_texts

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embedded(model: str = MODEL, rows: int = 6000) -> ray.data.Dataset:
    texts = [{"id": at, "text": f"Order {at} holds {at % 9} {'large ' * (at % 13)}boxes."} for at in range(rows)]
    return map_texts(ray.data.from_items(texts, override_num_blocks=60), model, output="embedding", workers=2, cpus=1)


if __name__ == "__main__":
    for row in embedded(*sys.argv[1:]).materialize().take(3):
        print(row["text"], row["embedding"][:4])
