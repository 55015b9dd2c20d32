"""Text generation with the models of `transformers`. See docs/llm.md. Only `compiling` needs that, or PyTorch."""

from supple.llm.generator import Generator

__all__ = ["Generator"]
