"""Gives a run of pytest the emulated device, and points the GPU tests at it."""

import os

from tools.cuda_emulator import install

install()
os.environ["SUPPLE_TEST_GPU"] = "cuda"
