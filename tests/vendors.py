"""CPU stand-ins for FlashInfer's and AITER's kernels.

Each takes the vendor's real signature, enforces its limits, and reads or writes scales in the vendor's layout. The
layouts are written here as reshapes, apart from the index formulas in ``mx_kernels``, so that a wrong one fails.
"""

import importlib.machinery
import inspect
import types

import torch
import torch.nn.functional as F

from mx_kernels.spec import reference
from mx_kernels.spec.formats import MXFP4, MXFP8

calls = []
"""``(kernel, M)`` for each call."""


def _pad(scales, rows, columns):
    return F.pad(scales, (0, -scales.shape[1] % columns, 0, -scales.shape[0] % rows))


def _width(payload):
    return payload.shape[1] // (32 if payload.dtype == MXFP8.dtype else 16)


def _product(a, a_scales, b, b_scales, dtype, out=None):
    def values(payload, scales):
        assert payload.stride(1) == 1
        assert scales.shape == (len(payload), _width(payload))
        return reference.dequantize(payload, scales, "row_major", torch.float64)

    product = (values(a, a_scales) @ values(b, b_scales).T).to(dtype)
    return product if out is None else out.copy_(product)


def _swizzle(scales):
    padded = _pad(scales, 128, 4)
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).reshape(padded.shape)


def _unswizzle(scales, payload):
    assert scales.is_contiguous()
    tiles = scales.view(-(-len(payload) // 128), -(-_width(payload) // 4), 32, 4, 4)
    return tiles.transpose(1, 3).flatten(3).flatten(0, 2)[: len(payload), : _width(payload)]


def install_flashinfer(patch):
    """Replaces the installed FlashInfer's functions, through ``patch(module, name, value)``."""
    import flashinfer
    from flashinfer.gemm import gemm_base

    def replace(body):
        signature = inspect.signature(getattr(flashinfer, body.__name__))

        def checked(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return body(**bound.arguments)

        patch(flashinfer, body.__name__, checked)

    def gemm(a, b, a_descale, b_descale, out, out_dtype, backend, use_8x4_sf_layout, **rest):
        assert not use_8x4_sf_layout
        assert b.shape[1] % {"cute-dsl": 8, "cutlass": 32, "cudnn": 32}[backend] == 0
        calls.append((backend, len(a)))
        return _product(a, _unswizzle(a_descale, a), b.T, _unswizzle(b_descale, b.T), out_dtype, out)

    @replace
    def mm_mxfp8(**arguments):
        gemm_base._check_mm_mxfp8_problem_size(**arguments)
        assert arguments["a_descale"].dim() == arguments["b_descale"].dim() == 1
        return gemm(**arguments)

    @replace
    def mm_fp4(**arguments):
        gemm_base._check_mm_fp4_problem_size(**arguments)
        assert not arguments["use_nvfp4"] and arguments["backend"] != "cutlass" and arguments["alpha"] == 1
        assert arguments["a_descale"].dim() == 2
        return gemm(**{**arguments, "b_descale": arguments["b_descale"].T})

    def quantize(x, format):
        calls.append(("quantize", len(x)))
        return reference.quantize(x, format, "rceil", "row_major")

    @replace
    def mxfp8_quantize(input, is_sf_swizzled_layout, **rest):
        payload, scales = quantize(input, MXFP8)
        return payload, (_swizzle(scales) if is_sf_swizzled_layout else scales).flatten()

    @replace
    def mxfp4_quantize(a, **rest):
        payload, scales = quantize(a, MXFP4)
        return payload, _swizzle(scales)


def swizzle_weight_scales(scales, n, k):
    return _swizzle(scales).flatten()


def _shuffle(scales):
    padded = _pad(scales, 256, 8)
    return padded.view(-1, 2, 16, padded.shape[1] // 8, 2, 4).permute(0, 3, 5, 2, 4, 1).reshape(padded.shape)


def _unshuffle(scales, payload):
    assert scales.is_contiguous() and _width(payload) % 8 == 0
    tiles = scales.view(torch.uint8).view(-1, _width(payload) // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).flatten(3).flatten(0, 2)[: len(payload)]


def _unshuffle_weight(weight, n):
    return weight.view(torch.uint8).view(n // 16, -1, 2, 16, 16).permute(0, 3, 1, 2, 4).reshape(n, -1)


# AITER's functions, with the signatures that they have at commit e4048607.


def shuffle_weight(x, layout=(16, 16), use_int4=False, is_guinterleave=False, gate_up=False, pad_k_to=0):
    return x.view(len(x) // 16, 16, -1, 2, 16).permute(0, 2, 3, 1, 4).reshape(x.shape)


def dynamic_mxfp4_quant(x, scaling_mode="even"):
    calls.append(("quantize", len(x)))
    payload, scales = reference.quantize(x, MXFP4, "even", "row_major")
    return payload, scales.T.contiguous().T


def per_1x32_f4_quant_hip(x, scale=None, quant_dtype=None, shuffle=False, num_rows=None, num_rows_factor=1):
    calls.append(("quantize", len(x)))
    payload, scales = reference.quantize(x, MXFP4, "rceil", "row_major")
    return payload.view(torch.float4_e2m1fn_x2), (_shuffle(scales) if shuffle else scales).view(torch.float8_e8m0fnu)


def act_mul_and_mxfp4_quant(x, activation, scaling_mode="even", shuffle=False, scale_shuffle_padding=False):
    assert x.dim() == 2 and not scale_shuffle_padding
    assert not shuffle, "AITER misplaces shuffled scales when K is not a multiple of 256"
    calls.append(("act_mul_and_mxfp4_quant", len(x)))
    return reference.quantize(reference.act_mul(*x.chunk(2, -1), activation), MXFP4, "even", "row_major")


def _get_config(M, N, K, shuffle=False):
    return {"NUM_KSPLIT": 4 if M <= 512 else 1}, True


def gemm_afp4wfp4(x, w, x_scales, w_scales, dtype=torch.bfloat16, y=None, config=None, skip_reduce=False):
    assert x.dtype == w.dtype == x_scales.dtype == w_scales.dtype == torch.uint8
    calls.append(("gemm_afp4wfp4" if config is None else f"gemm_afp4wfp4 split {config['NUM_KSPLIT']}", len(x)))
    return _product(x, x_scales, w, w_scales, dtype, y)


def gemm_afp4wfp4_preshuffle(
    x_fp4, w_preshuf, x_scales, w_scales, dtype=torch.bfloat16, y=None, config=None, skip_reduce=False
):
    calls.append(("gemm_afp4wfp4_preshuffle", len(x_fp4)))
    weight = _unshuffle_weight(w_preshuf, 16 * len(w_preshuf))
    x_scales = x_scales if len(x_fp4) < 32 else _unshuffle(x_scales, x_fp4)
    return _product(x_fp4, x_scales, weight, _unshuffle(w_scales, weight), dtype, y)


def gemm_afp4wfp4_preshuffled_weight_scales(x, w, x_scales, w_scales, dtype=torch.bfloat16, y=None, config=None):
    return gemm_afp4wfp4_preshuffle(x, w, x_scales, w_scales, dtype, y, config)


def gemm_a4w4(
    A,
    B,
    A_scale,
    B_scale,
    bias=None,
    dtype=torch.bfloat16,
    alpha=1.0,
    beta=0.0,
    bpreshuffle=True,
    apreshuffle=False,
    global_A_scale=None,
    global_B_scale=None,
):
    assert A.dtype == B.dtype == torch.float4_e2m1fn_x2 and A_scale.dtype == B_scale.dtype == torch.float8_e8m0fnu
    assert len(A_scale) % 256 == 0
    calls.append(("gemm_a4w4", len(A)))
    payload, weight = A.view(torch.uint8), _unshuffle_weight(B, len(B))
    return _product(payload, _unshuffle(A_scale, payload), weight, _unshuffle(B_scale, weight), dtype)


AITER = {
    "aiter": (gemm_a4w4, per_1x32_f4_quant_hip),
    "aiter.ops": (),
    "aiter.ops.shuffle": (shuffle_weight,),
    "aiter.ops.triton": (),
    "aiter.ops.triton.activation": (act_mul_and_mxfp4_quant,),
    "aiter.ops.triton.quant": (dynamic_mxfp4_quant,),
    "aiter.ops.triton.gemm_afp4wfp4": (
        _get_config,
        gemm_afp4wfp4,
        gemm_afp4wfp4_preshuffle,
        gemm_afp4wfp4_preshuffled_weight_scales,
    ),
}


def install_aiter(register):
    """Makes an ``aiter`` package, through ``register(name, module)``. The real one imports only under ROCm."""
    for name, functions in AITER.items():
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        vars(module).update({function.__name__: function for function in functions}, __path__=[])
        register(name, module)
