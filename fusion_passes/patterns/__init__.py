"""The producers as plain PyTorch writes them, after Inductor's decompositions."""

from fusion_passes.patterns.activation import gated_activation
from fusion_passes.patterns.norm import rms_norm

PRODUCERS = (gated_activation, rms_norm)
