"""Winograd's algorithm for 3x3 convolutions, and for the gradients of their weights."""
