"""The sm_90 GEMMs, and the folded weights that they read."""
