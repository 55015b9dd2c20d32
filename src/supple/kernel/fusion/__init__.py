"""The decisions of fusion: what is stored, in what order of axes, and what shares a kernel."""
