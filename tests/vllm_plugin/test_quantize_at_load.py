"""``MX_FUSION_QUANTIZE``, on a simulated sm_90."""

from dataclasses import replace

import pytest
import torch

import mx_kernels as mx
from tests.vllm_plugin import cases
from tests.vllm_plugin.cases import HIDDEN, LAYERS, TOGGLE, Case
from tests.vllm_plugin.draft_cases import Target
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.results import BOUNDS, error, median_error
from tests.vllm_plugin.test_weights import DIRECT, EAGER, assert_reloads

ARCH = "sm_90"
BOTH = {"MX_FUSION_QUANTIZE": "attention,head"}
STRICT = {"MX_FUSION_STRICT": "1"}
GPT_OSS = GptOss(custom_ops=(TOGGLE,), engine=EAGER, environment=BOTH | STRICT, rows=(33,))
X = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()


def rounded(x, rounding):
    return mx.dequantize(*mx.quantize(x, "mxfp8", rounding=rounding), "mxfp8", dtype=torch.float32)


def assert_head_of(case, logits):
    """MXFP8 moves the logits by about 4%, so the bound tells a quantized head from the checkpoint's."""
    assert error(logits, rounded(X, "rceil") @ rounded(case.checkpoint()[1]["lm_head.weight"], "even").T) < 5e-3


def test_attention_runs_on_our_gemms_with_its_norms_fused(gpu):
    result = gpu.call("moe:run", case := replace(GPT_OSS, engine={}), gpu.folder)
    assert f"mx-fusion: {2 * LAYERS} attention layers are now MXFP8, as MX_FUSION_QUANTIZE asks" in result.lines("INFO")
    assert result.summary.startswith(f"fused 0 activation and {LAYERS} norm sites, skipped 0; {2 * LAYERS} GEMMs")
    assert not result.lines("WARNING")
    assert median_error(result.outputs[33], case.expected(cases.tokens(33))) < BOUNDS["mxfp8"]


def test_the_head_is_mxfp8_and_the_embedding_is_not(gpu):
    _, logits, embedding = gpu.call("heads:logits", GPT_OSS, X, gpu.folder)
    assert_head_of(GPT_OSS, logits)
    assert torch.equal(embedding, GPT_OSS.checkpoint()[1]["model.embed_tokens.weight"])


class WithAnMxHead(Case):
    def checkpoint(self):
        config, tensors = super().checkpoint()
        head = mx.quantize(tensors["model.embed_tokens.weight"][:500].flip(1), "mxfp8")
        tensors |= dict(zip(("lm_head.weight", "lm_head.weight_scale"), head, strict=True))
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:500].clone()
        config["quantization_config"]["ignore"] = []
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["Linear", "re:.*lm_head$"]
        return config | {"tie_word_embeddings": False, "vocab_size": 500}, tensors


def test_a_head_that_the_checkpoint_has_in_mx_is_ours_with_its_padded_vocabulary(gpu):
    result, logits, _ = gpu.call("heads:logits", case := WithAnMxHead("Qwen3", engine=EAGER), X, gpu.folder)
    weight = mx.dequantize(*map(case.checkpoint()[1].get, ("lm_head.weight", "lm_head.weight_scale")), "mxfp8")
    assert f"mx-fusion: {4 * LAYERS + 1} dense MXFP8 layers run on our GEMMs" in result.lines("INFO")
    assert error(logits, rounded(X, "rceil") @ weight.float().T) < 5e-3


def test_a_head_in_two_shards(pair):
    assert_head_of(GPT_OSS, pair.each("heads:logits", GPT_OSS, X, pair.folder)[0][1])


@pytest.mark.parametrize("directly", [False, True], ids=["layerwise", "direct"])
def test_a_reload_quantizes_the_new_weights_in_place(gpu, directly):
    first = replace(GPT_OSS, engine=EAGER | {"load_format": "dummy"} | (DIRECT if directly else {}))
    assert_reloads(gpu, first, [(new := replace(GPT_OSS, seed=1), directly)])
    assert_head_of(new, gpu.call("heads:logits", first, X, gpu.folder, new, directly)[1])


def test_a_model_whose_code_is_transformers_own_is_quantized_too(gpu):
    result, logits, _ = gpu.call(
        "heads:logits", case := Target(format=None, engine=EAGER, environment=BOTH), X, gpu.folder
    )
    assert_head_of(case, logits)
    assert f"mx-fusion: {2 * LAYERS + 1} dense MXFP8 layers run on our GEMMs" in result.lines("INFO")


def test_a_tied_head_stays_whole_and_says_so(gpu):
    case = Case(format=None, engine=EAGER, environment=BOTH)
    result, logits, embedding = gpu.call("heads:logits", case, X, gpu.folder)
    assert torch.equal(embedding, case.checkpoint()[1]["model.embed_tokens.weight"])
    assert error(logits, X.float() @ embedding.float().T) < 5e-3
    assert any("=head is not applied, since the weight is tied" in line for line in result.lines("WARNING"))
    with pytest.raises(RuntimeError, match="strict mode: MX_FUSION_QUANTIZE=head is not applied"):
        gpu.run(replace(case, environment=BOTH | STRICT))


@pytest.mark.parametrize("how", ["by name", "by an alias", "in another method"])
def test_a_head_whose_weight_the_model_reads_itself_stays_whole(gpu, how):
    call = "heads:logits_of_a_model_that_reads_the_weight"
    result, logits = gpu.call(call, case := replace(GPT_OSS, environment=BOTH), X, gpu.folder, how)
    assert error(logits, X.float() @ case.checkpoint()[1]["lm_head.weight"].float().T) < 5e-3
    (warning,) = result.lines("WARNING")
    assert "=head is not applied, since GptOssForCausalLM" in warning and warning.endswith("reads the weight itself")


def test_layers_that_are_mx_already_stay_as_they_are(gpu):
    case = Case(format="mxfp4", engine=EAGER, rows=(33,))
    asked = gpu.run(replace(case, environment={"MX_FUSION_QUANTIZE": "attention"}))
    assert torch.equal(asked.outputs[33], gpu.run(case).outputs[33])
