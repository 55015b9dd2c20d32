"""Operators that are plain functions over other operators. See `define`."""

from supple.ops.composites import layers, regions, sampling, selection  # noqa: F401 (imported for their operators)
