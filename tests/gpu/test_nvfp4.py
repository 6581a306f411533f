"""NVFP4 weights on every backend. `make sanitize` runs the tests with "small" in their names."""

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Shape, random_tokens
from mx_kernels.backends import Operands
from mx_kernels.spec import nvfp4
from mx_kernels.spec.formats import FOLDED
from tests.gpu.test_hopper_gemms import BACKENDS, BOUND, folded_for, gemm_of, linear, random, uneven, worst_row
from tests.gpu.test_moe import backend, device, tiles_of  # noqa: F401
from tests.moe.cases import check_each_gemm
from tests.runtime.data import assert_same_bytes
from tests.runtime.nvfp4_cases import Stack, TestExperts, TestTriton, random_weight, values_in  # noqa: F401

pytestmark = pytest.mark.gpu

hopper = pytest.mark.parametrize("kernel", BACKENDS)


@pytest.fixture
def token_counts():
    return 150, 1, 257, 2500


def weight_of(given, kernel):
    """A prepared weight, and the float64 values that its kernel multiplies."""
    weight = mx.prepare_weight(*given[:2], "nvfp4", global_scale=given[2], gemm_backend=kernel)
    assert weight.layout == ("row_major" if kernel == "triton" else FOLDED)
    return weight, values_in(weight.layout, *given)


def check_every_tile(kernel, given, inputs, bias=None, bound=BOUND):
    weight, values = weight_of(given, kernel)
    gemm = gemm_of(kernel, "nvfp4", weight.n, weight.k)
    for x in inputs:
        m, (payload, scales) = len(x), folded_for(weight, x)
        for tile in {gemm.default(m), gemm.invariant(), *gemm.candidates(m)}:
            guarded = x.new_full((m + 16, weight.n), torch.nan)
            gemm.run(tile, Operands(payload, scales, FOLDED, weight.data, weight.scales, FOLDED, bias, guarded[8:-8]))
            assert worst_row(guarded[8:-8], x, values, bias) < bound, (m, tile)
            assert guarded[:8].isnan().all() and guarded[-8:].isnan().all(), (m, tile)


def test_a_small_weight_folds_as_on_the_cpu():
    given = random_weight(200, 416)
    on_gpu, values = weight_of([each.cuda() for each in given], "auto")
    assert torch.equal(values.cpu(), nvfp4.rounded(*given))
    assert_same_bytes(on_gpu.unpack(), given[:2])


@pytest.mark.parametrize("kernel", ["triton", *BACKENDS])
@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (6144, 4096), (136, 1376)])
def test_every_row_is_within_the_bound_and_repeats(kernel, n, k):
    weight, values = weight_of(nvfp4.quantize(random(n, k) * 0.02), kernel)
    for m in (1, 31, 33, 129, 1024, 8192):
        x, bias = uneven(m, k), random(n) if m % 2 else None
        out = linear(x, weight, bias)
        assert worst_row(out, x, values, bias) < BOUND, m
        assert torch.equal(out, linear(x, weight, bias)), m


@hopper
@pytest.mark.parametrize(("n", "k"), [(136, 1376), (201, 4096 + 160), (64, 32)])
def test_every_tile_of_small_shapes_writes_its_output_and_no_more(kernel, n, k):
    check_every_tile(kernel, random_weight(n, k, device="cuda"), [uneven(m, k) for m in (1, 13, 31, 257)], random(n))


@hopper
def test_every_code_under_every_scale_of_a_small_weight_is_decoded_exactly(kernel):
    """An identity matrix picks out single values, which bfloat16 holds."""
    payload, scales, _ = random_weight(256, 256, device="cuda")
    weight, values = weight_of((payload, scales, torch.ones((), device="cuda")), kernel)
    x = torch.eye(256, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(torch.cat([linear(rows, weight) for rows in x.split(32)]).double(), values.T)


@hopper
def test_extreme_rows_and_global_scales_keep_to_themselves(kernel):
    payload, scales, overall = random_weight(256, 12288, device="cuda")
    overall[128:] *= 2.0**-30
    weight, values = weight_of((payload, scales, overall), kernel)
    x = random(8, 12288)
    x[1, 5000], x[3, -1], x[4], x[5, 4096:] = torch.nan, torch.inf, 0, 0
    x[6] *= 2.0**-60
    x[7] *= 2.0**80
    out, finite = linear(x, weight), [0, 2, 5, 6, 7]
    assert out[[1, 3]].isnan().all() and not out[4].any()
    for rows in (slice(128), slice(128, None)):
        assert worst_row(out[finite, rows], x[finite], values[rows]) < BOUND


@hopper
@pytest.mark.parametrize("k", [4096, 28672])
def test_a_growing_sum_does_not_swallow_later_products(kernel, k):
    weight, values = weight_of(nvfp4.quantize(random(1024, k).abs()), kernel)
    x = random(1024, k).abs()
    assert worst_row(linear(x, weight), x, values) < BOUND


@hopper
@pytest.mark.parametrize("k", [32, 4096, 28672])
def test_the_largest_sum_does_not_overflow_in_any_tile(kernel, k):
    payload, scales, overall = random_weight(128, k, device="cuda", scales=(119, 120))
    # Equal runs all round the same way in CUTLASS's fp16 total, each by at most half a unit in the last place.
    drift = k / 256 * 2**-11 if kernel == "cutlass" else 0
    x = torch.full_like(random(256, k), 448)
    check_every_tile(kernel, (payload.fill_(0x77), scales, overall), [x], bound=BOUND + drift)


def test_experts_over_several_segments(device, backend, tiles_of):  # noqa: F811
    stack = Stack.random(shape := Shape(experts=3, top_k=1, hidden=4096 + 160, intermediate=4096 + 32), device)
    check_each_gemm(stack, stack.prepare(), backend, *random_tokens(150, shape, device), tiles_of)
