"""The low-M kernels for sm_90, in CuTeDSL. A build imports this package by itself, which spares it PyTorch's import."""
