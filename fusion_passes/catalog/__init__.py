"""What a config says a model's layers are, and which of them run on our kernels in vLLM. Nothing imports vLLM."""
