"""torch.compile passes that fuse activations and norms into MX quantization, and choose each GEMM's backend by M."""

from fusion_passes.backend import inductor_options
from fusion_passes.capturing import capture, fuse
from fusion_passes.inspection import explain

__all__ = ["capture", "explain", "fuse", "inductor_options", "vllm_pass"]


def vllm_pass(graph: object) -> None:
    """The name to give in vLLM's ``inductor_passes``. The plugin puts the pass itself in its place."""
    raise RuntimeError("fusion_passes.vllm_pass needs vLLM to load the mx_fusion plugin: add it to VLLM_PLUGINS")
