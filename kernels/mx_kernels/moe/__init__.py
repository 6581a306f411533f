"""Mixture-of-experts layers: prepared experts, the fused operator, and its reference."""
