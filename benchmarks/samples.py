"""Real inputs for measuring error: prose that comes with Python, and photographs that come with scikit-image."""

from __future__ import annotations

from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from engines import Inputs
from skimage import data
from torch.nn import functional

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "clock", "moon", "brick", "grass")
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def passages(name: str, shape: tuple[int, ...], count: int) -> list[Inputs]:
    """Batches of whole passages, in a fixed random order."""
    (batch, length), words = shape, [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
    starts = np.random.default_rng(0).permutation(len(words) // length)[: count * batch] * length
    texts = [" ".join(words[start : start + length]) for start in starts]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=length)["input_ids"]
    return [(ids, torch.ones_like(ids)) for ids in torch.tensor(tokens).split(batch) if len(ids) == batch]


def crops(shape: tuple[int, ...], count: int) -> list[Inputs]:
    """Batches of random squares, each of at least half a photograph's height."""
    random, squares = np.random.default_rng(0), []
    images = [torch.from_numpy(np.atleast_3d(getattr(data, name)())).permute(2, 0, 1) / 255 for name in PHOTOGRAPHS]
    for number in range(count * shape[0]):
        image = images[number % len(images)].expand(3, -1, -1)
        side = int(min(image.shape[1:]) * random.uniform(0.5, 1))
        top, left = (random.integers(size - side + 1) for size in image.shape[1:])
        square = image[None, :, top : top + side, left : left + side]
        squares.append((functional.interpolate(square, shape[2:], mode="bilinear", antialias=True) - MEAN) / DEVIATION)
    return [(batch,) for batch in torch.cat(squares).split(shape[0])]
