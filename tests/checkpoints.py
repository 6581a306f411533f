"""The pieces of a compressed-tensors checkpoint, written out here so that tests do not rely on the package's writer."""

import mx_kernels as mx


def compressed_tensors_config(format, weight_only=False):
    weights = {
        "num_bits": int(format[-1]),
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "symmetric": True,
        "scale_dtype": "torch.uint8",
    }
    activations = None if weight_only else {**weights, "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized" if format == "mxfp4" else "mxfp8-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
    }


def quantize_projections(tensors, format, packed):
    """``packed`` gives payloads the name that compressed-tensors has for 4-bit ones."""
    result = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            result[f"{name}_packed" if packed else name], result[f"{name}_scale"] = mx.quantize(tensor, format)
        else:
            result[name] = tensor
    return result
