"""Speculative decoding on a simulated sm_90: each model gets the kernels that its own config calls for."""

from dataclasses import dataclass, replace

import pytest
import torch.nn.functional as F

from tests.vllm_plugin import cases
from tests.vllm_plugin.cases import Case
from tests.vllm_plugin.draft_cases import FIRST, Eagle3, Target, speculation
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.results import BOUNDS, EVERY_SITE, error
from tests.vllm_plugin.test_quantize_at_load import GPT_OSS, STRICT, X, assert_head_of

ARCH = "sm_90"
DRAFT = "mx-fusion: draft model: "


def load(gpu, target, draft, x=None):
    return gpu.call("drafts:load", target, draft, gpu.folder, x)


def assert_ours(gpu, target, draft, holder):
    """The draft's MLP is the first of the case ``holder``."""
    result, kernels = load(gpu, target, draft, X)
    assert kernels == {f"MxFusion{holder.format.capitalize()}LinearKernel"} and not result.lines("WARNING")
    assert f"{DRAFT}4 dense {holder.format.upper()} layers run on our GEMMs" in result.lines("INFO")
    weights, names = cases.float_weights(holder), (f"{FIRST}mlp.{part}_proj" for part in ("gate", "up", "down"))
    gate, up, down = (cases.as_multiplied(holder, name, weights[f"{name}.weight"]).float() for name in names)
    x = cases.rounded(X.float(), "mxfp8")
    expected = cases.rounded(F.silu(x @ gate.T) * (x @ up.T), "mxfp8") @ down.T
    assert error(result.outputs[len(X)], expected) < BOUNDS["mxfp8"]


@pytest.mark.parametrize("target", [GptOss(), Case("Qwen3")], ids=["gpt-oss", "the same format"])
def test_a_weight_only_draft_keeps_vllms_kernel(gpu, target):
    result, (kernel,) = load(gpu, target, draft := Eagle3(source="weight-only"))
    (warning,) = result.lines("WARNING")
    assert kernel.startswith(("Marlin", "Humming"))
    assert warning.startswith(f"{DRAFT}4 dense MX layers keep vLLM's kernel, since the checkpoint is weight-only")
    with pytest.raises(RuntimeError, match=r"strict mode: .* since the checkpoint is weight-only"):
        load(gpu, replace(target, environment=STRICT), draft)


@pytest.mark.parametrize(
    ("target", "format"),
    [
        (Case("Qwen3", source="weight-only"), "mxfp8"),
        (Case("Qwen3", "nvfp4", "modelopt weight-only"), "nvfp4"),
        (Case("Qwen3", None), "mxfp4"),
    ],
    ids=["beside a weight-only target", "in NVFP4", "beside a 16-bit target"],
)
def test_a_draft_that_declares_quantized_activations_is_ours(gpu, target, format):
    assert_ours(gpu, target, draft := Eagle3(format=format, seed=1), draft)


def test_an_mtp_layer_is_ours_by_its_targets_config(gpu):
    assert_ours(gpu, target := Target(has_mtp=True, environment=STRICT), None, replace(target, seed=1))


def test_an_mtp_layer_of_a_weight_only_checkpoint_keeps_vllms_kernel(gpu):
    result, (kernel,) = load(gpu, Target(has_mtp=True, source="weight-only"), None)
    assert kernel.startswith(("Marlin", "Humming")) and "weight-only" in result.lines("WARNING")[0]


@dataclass(frozen=True)
class Lacking(Eagle3):
    """It lacks ``names``, and its config would have its head quantized."""

    names: tuple = ()

    def checkpoint(self):
        config, tensors = super().checkpoint()
        config["quantization_config"]["ignore"].remove("lm_head")
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["Linear", "re:.*lm_head$"]
        return config, {name: each for name, each in tensors.items() if name not in self.names}


def test_a_draft_may_lack_what_it_shares_with_its_target_and_nothing_else(gpu):
    shared = "embed_tokens.weight", "lm_head.weight"
    assert load(gpu, Target(), Lacking(names=shared))[1] == {"MxFusionMxfp8LinearKernel"}
    with pytest.raises(RuntimeError, match=r"Look for .*mlp.up_proj.weight_scale"):
        load(gpu, Target(), Lacking(names=(*shared, "midlayer.mlp.up_proj.weight_scale")))


@pytest.mark.parametrize(("method", "compiled"), [("mtp", 0), pytest.param("eagle3", 1, marks=pytest.mark.full)])
def test_a_draft_costs_its_target_no_fusion(gpu, method, compiled):
    """vLLM compiles the EAGLE3 draft's one layer, and not this MTP layer."""
    result, rotated, fused, eager = gpu.call("drafts:run_compiled", method, gpu.folder)
    counts = [line for line in result.lines("INFO") if line.startswith("mx-fusion: fused")]
    assert EVERY_SITE in counts[0] and len(counts) == 1 + compiled and not result.lines("WARNING")
    assert rotated == cases.LAYERS + compiled and error(fused, eager) < BOUNDS["mxfp8"]


def test_n_gram_drafts_share_no_head_so_it_can_be_quantized(gpu):
    case = replace(GPT_OSS, engine=GPT_OSS.engine | speculation("ngram"))
    assert_head_of(case, gpu.call("heads:logits", case, X, gpu.folder)[1])
