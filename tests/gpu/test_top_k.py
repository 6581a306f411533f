"""Our choice of experts beside vLLM's kernel, which it replaces."""

import pytest
import torch

from mx_kernels.backends.triton import top_k
from tests.matrix import matrix

pytestmark = pytest.mark.gpu


@matrix(sizes=[(32, 4), (60, 4), (128, 8), (512, 10)], dtype=[torch.bfloat16, torch.float32], renormalize=[True, False])
def test_the_experts_and_their_weights_are_vllms(sizes, dtype, renormalize):
    theirs = pytest.importorskip("vllm._custom_ops").topk_softmax
    logits = (torch.randn(4099, sizes[0], device="cuda") * 2).bfloat16().to(dtype)
    padding = torch.arange(len(logits), device="cuda") > 4000
    weights, ids = top_k.choose(logits, sizes[1], renormalize, padding)
    expected = torch.empty_like(weights), torch.empty_like(ids)
    theirs(*expected, torch.empty_like(ids), logits, renormalize, is_padding=padding)
    assert torch.equal(ids, expected[1])
    torch.testing.assert_close(weights[~padding], expected[0][~padding], rtol=1e-5, atol=0)
