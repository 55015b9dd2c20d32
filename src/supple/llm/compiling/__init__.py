"""Compiles a model of transformers for the engine. No model is written by hand: its own code is traced."""
