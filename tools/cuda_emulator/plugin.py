"""Gives a run of pytest the emulated device, and points the GPU tests at it."""

import os

from tools.cuda_emulator import install
from tools.cuda_emulator.pytorch import play_kernels

install()
os.environ["SUPPLE_TEST_GPU"] = "cuda"
if "libemulated_cudart" in os.environ.get("LD_PRELOAD", ""):
    play_kernels()
