"""torch.compile passes that fuse activations and norms into MX quantization, and choose each GEMM's backend by M."""

from fusion_passes.backend import inductor_options
from fusion_passes.inspection import explain

__all__ = ["explain", "inductor_options"]
