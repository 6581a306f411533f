"""The tests of the router's kernel, for any device."""

import torch

from mx_kernels.backends.triton import router, top_k
from mx_kernels.ops.router import specified
from mx_kernels.spec import experts as reference
from tests.matrix import matrix


def operands(tokens, k, experts, dtype, device):
    torch.manual_seed(tokens)
    x, residual = torch.randn(2, tokens, k)
    parameters = 1 + torch.randn(k) / 8, torch.randn(experts, k) * k**-0.5, torch.randn(experts)
    return [each.to(device, dtype, copy=True) for each in (x, residual, *parameters)]


def check(given):
    normed, total, logits = router.router(given[0], len(given[3]))(*given, 1e-5)
    expected, step = specified(*given, 1e-5), torch.finfo(normed.dtype).eps
    torch.testing.assert_close(total, expected[1], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(normed, expected[0], rtol=step, atol=1e-7, equal_nan=True)
    exact = normed.double() @ given[3].double().T + (0 if given[4] is None else given[4])
    slack = 1e-5 if logits.numel() <= router.MOST_LOGITS else 4 * step  # cuBLAS may round the parts of a split K
    torch.testing.assert_close(logits.double(), exact, rtol=step, atol=slack, equal_nan=True)
    return logits


class TestRouter:
    @matrix(sizes=[(2880, 32), (4096, 6), (72, 1)], dtype=[torch.bfloat16, torch.float16])
    def test_a_small_batch_has_its_norm_its_sum_and_its_logits(self, device, sizes, dtype):
        for tokens in (1, 3) if device.type == "cpu" else (1, 3, 128, 129, 5000):
            check(operands(tokens, *sizes, dtype, device))

    def test_a_small_batch_needs_no_bias(self, device):
        check([*operands(3, 2048, 128, torch.bfloat16, device)[:-1], None])

    def test_a_small_batch_with_too_many_logits_has_them_from_the_library(self, device):
        check(operands(2, 64, router.MOST_LOGITS, torch.bfloat16, device))

    def test_small_rows_may_be_strided_or_unaligned_and_nan_stays_in_its_row(self, device):
        x, residual, *parameters = operands(3, 64, 5, torch.bfloat16, device)
        x[1, 9] = torch.nan
        shifted = torch.cat([residual[0, :1], residual.flatten()])[1:].view_as(residual)
        logits = check([x.repeat(1, 2)[:, :64], shifted, *parameters])
        assert logits.isnan().all(1).tolist() == [False, True, False]

    @matrix(
        sizes=[(32, 4), (1, 1), (60, 4), (128, 8), (256, 32), (500, 10)],
        dtype=[torch.bfloat16, torch.float32],
        renormalize=[True, False],
    )
    def test_a_small_batch_has_the_references_experts(self, device, sizes, dtype, renormalize):
        """Logits in quarters have many ties."""
        logits = ((torch.randn(7, sizes[0] + 3) * 8).round() / 4).to(device, dtype)[:, 3:]
        logits[1, -1], logits[2, 0], logits[3], logits[4, 1:] = torch.nan, torch.inf, -torch.inf, -torch.inf
        for padding in (None, torch.arange(7, device=device) > 4):
            weights, ids = top_k.choose(logits, sizes[1], renormalize, padding)
            expected = reference.choose(logits, sizes[1], renormalize, padding)
            assert torch.equal(ids, expected[1])
            torch.testing.assert_close(weights, expected[0], rtol=1e-5, atol=0)
        assert [each.shape for each in top_k.choose(logits[:0], sizes[1], renormalize, None)] == [(0, sizes[1])] * 2
