"""Trains a small transformer to reverse sequences of digits, with Supple and NumPy alone."""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np

import supple
from supple.script import R

DIGITS, LENGTH, WIDTH, HEADS, LAYERS = 10, 8, 32, 4, 2
BATCH, RATE, DECAYS = 64, 3e-3, (0.9, 0.99)


def logits(tokens: Any, weights: dict[str, Any]) -> Any:
    x = R.nn.embedding(weights["digits"], tokens) + weights["positions"]
    for layer in range(LAYERS):
        qkv, out, up, down = (weights[f"{name}{layer}"] for name in ("qkv", "out", "up", "down"))
        heads = R.reshape(R.nn.rms_norm(x, None) @ qkv, (x.shape[0], LENGTH, 3 * HEADS, WIDTH // HEADS))
        x += R.reshape(R.nn.attention(*R.split(heads, 3, axis=2)), x.shape) @ out
        x += R.nn.gelu(R.nn.rms_norm(x, None) @ up) @ down
    return R.nn.rms_norm(x, None) @ weights["head"]


def loss(tokens: Any, **weights: Any) -> Any:
    scores = R.reshape(R.nn.log_softmax(logits(tokens, weights)), (-1, DIGITS))
    return R.nn.nll_loss(scores, R.flatten(R.flip(tokens, 1)))


def initial_weights(random: np.random.Generator) -> dict[str, np.ndarray]:
    shapes = {"digits": (DIGITS, WIDTH), "positions": (LENGTH, WIDTH), "head": (WIDTH, DIGITS)}
    for layer in range(LAYERS):
        shapes |= {f"qkv{layer}": (WIDTH, 3 * WIDTH), f"out{layer}": (WIDTH, WIDTH)}
        shapes |= {f"up{layer}": (WIDTH, 4 * WIDTH), f"down{layer}": (4 * WIDTH, WIDTH)}
    return {name: random.standard_normal(shape, "float32") * shape[0] ** -0.5 for name, shape in shapes.items()}


def main(steps: int) -> float:
    """Gives the share of new sequences that the trained model reverses."""
    random, batch = np.random.default_rng(0), R.Tensor(("batch", LENGTH), "int64")
    weights = initial_weights(random)
    types = {name: R.Tensor(x.shape, "float32") for name, x in weights.items()}
    step = supple.compile(supple.grad(supple.trace(loss, batch, **types), "main", list(weights)))["main_grad"]

    moments, start = {name: np.zeros((2, *x.shape), "float32") for name, x in weights.items()}, time.perf_counter()
    for count in range(1, steps + 1):
        value, gradients = step(random.integers(DIGITS, size=(BATCH, LENGTH)), **weights)
        for weight, pair, gradient in zip(weights.values(), moments.values(), gradients, strict=True):  # Adam
            for moment, decay, new in zip(pair, DECAYS, (gradient, gradient**2), strict=True):
                moment += (1 - decay) * (new - moment)
            mean, square = (moment / (1 - decay**count) for moment, decay in zip(pair, DECAYS, strict=True))
            weight -= RATE * mean / (np.sqrt(square) + 1e-8)
        if count % 50 == 0:
            print(f"step {count}: loss {value:.4f}, {time.perf_counter() - start:.1f} s")

    module = supple.trace(lambda tokens, **weights: R.argmax(logits(tokens, weights), -1), batch, **types)
    predict, tokens = (
        supple.compile(supple.bind_params(module, **weights)),
        random.integers(DIGITS, size=(1000, LENGTH)),
    )
    share = float((predict(tokens) == tokens[:, ::-1]).all(1).mean())
    print(f"{tokens[0]} -> {predict(tokens[:1])[0]}; {share:.1%} of {len(tokens)} new sequences are right")
    return share


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args().steps)
