"""The PyTorch front end: one importer of FX graphs, behind `torch.export` and behind `torch.compile`.

This file imports none of the package's modules, or two threads that start from different ones could each get the
other's half made. PyTorch's own modules import each other in circles, so one thread imports them first, for all.
"""

import torch._dynamo  # noqa: F401
