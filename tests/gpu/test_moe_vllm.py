"""A small MX mixture-of-experts model in real vLLM engines, with the toggle and without."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from benchmarks.servers import QUIET, TOGGLE
from tests.vllm_plugin import cases, moe_cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]


def engine_scores(folder, prompt, ours):
    """The log-probability of each prompt token after the first, and of eight decoded ones.

    Padding the router's GEMM, which Inductor decides by a timing, misroutes tokens. The plugin must prevent it.
    """
    os.environ.update(QUIET, VLLM_ENABLE_V1_MULTIPROCESSING="0", MX_FUSION_STRICT="1")
    import vllm

    llm = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_num_seqs=8,
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=1 << 26,
        compilation_config={
            "cudagraph_capture_sizes": [1],
            "custom_ops": [TOGGLE] if ours else [],
            "inductor_compile_config": {"force_shape_pad": True} if ours else {"shape_padding": False},
        },
    )
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, logprobs=0, prompt_logprobs=0
    )
    (result,) = llm.generate({"prompt_token_ids": prompt}, settings)
    tokens = [*prompt, *result.outputs[0].token_ids]
    positions = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return tokens, [position[token].logprob for token, position in zip(tokens[1:], positions, strict=True)]


def plain_scores(case, tokens, quantized):
    tokens = torch.tensor(tokens)
    logits = moe_cases.transformers_model(case, quantized)(tokens[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_log_probabilities_agree_with_stock_within_the_formats_own_error(tmp_path, capfd, format):
    """Medians, since a token near a tie may reach another expert."""
    moe_cases.write(case := moe_cases.MoeCase(format=format), tmp_path)
    prompt = cases.tokens(400).tolist()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        (tokens, ours), (_, stock) = pool.map(engine_scores, [tmp_path] * 2, [prompt] * 2, [True, False])
    assert "".join(capfd.readouterr()).count(f"{cases.LAYERS} MoE layers run fused_experts") == 1
    rounded, exact = (plain_scores(case, tokens, quantized) for quantized in (True, False))
    ours, own_error = torch.tensor(ours), (rounded - exact).abs().median()
    from_stock = (ours - torch.tensor(stock))[:-8].abs().median()
    print(f"\n{format}: {from_stock:.3f} from stock; the format's own error is {own_error:.3f}")
    assert (ours - rounded)[:-8].abs().median() < own_error
    assert (ours - rounded)[-8:].abs().median() < 2 * own_error
    assert from_stock < own_error
