"""The specification: formats, argument checks, and every operator in plain PyTorch."""
