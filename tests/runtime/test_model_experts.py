"""transformers' experts on fused_experts."""

import copy
import importlib
import io
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import mx_kernels as mx
from mx_kernels.models.experts import MXExperts
from mx_kernels.spec.formats import FOLDED, MIXED
from tests.runtime.data import assert_same_bytes, row_error
from tests.runtime.models import TOKENS, RoundedProducts, build, fill_experts, oracle

GATE = "its gate is not one that fused_experts has"
NORM = "it normalizes each expert's output, which fused_experts does not"
REFUSED = {"ErgoExperts": NORM, "MuseSparkExperts": NORM, "Step3p7Experts": GATE, "BailingHybridExperts": GATE}
ONE_OF_EACH_KIND = {
    *("GptOssExperts", "MixtralExperts", "NemotronHExperts", "DeepseekV4Experts", "Inkling2Experts", "AriaExperts"),
    *("Gemma4TextExperts", "MiniMaxM3VLExperts", "OpenAIPrivacyFilterExperts", "MuseSparkExperts", "Step3p7Experts"),
}
REGISTRY = [
    pytest.param(path, name, id=name, marks=() if name in ONE_OF_EACH_KIND else pytest.mark.full)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", path.read_text(), re.MULTILINE)
]


class AnyConfig(SimpleNamespace):
    """Answers for the names that the families give to a layer's sizes and constants."""

    @property
    def _experts_implementation(self):
        return self._experts_implementation_internal

    def __getattr__(self, name):
        for pattern, value in {
            "experts$": 4,
            "layer_idx": 1,
            "limits|limit_list": [6.0, 6.0],
            "intermediate|ffn": 96,
            "hidden_size|latent": 64,
            "mlp_hidden_act": "relu2",
            "hidden_activation": "gelu_pytorch_tanh",
            "act": "silu",
            "limit": 6.0,
            "alpha": 1.5,
            "gate_softcap": 3.0,
            "up_softcap": 5.0,
            "eps": 1e-6,
        }.items():
            if re.search(pattern, name) and not name.startswith("_"):
                return value
        raise AttributeError(name)


def experts_module(path, name):
    kind = getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)
    parameters = kind.__init__.__wrapped__.__code__
    more = {each: getattr(AnyConfig(), each) for each in parameters.co_varnames[2 : parameters.co_argcount]}
    module = kind(AnyConfig(_experts_implementation_internal="eager"), **more)
    fill_experts(module)
    return module


def routed(tokens=24):
    return torch.randn(tokens, 64), torch.rand(tokens, 4).argsort()[:, :2], 3 * torch.rand(tokens, 2)


@pytest.mark.parametrize(("path", "name"), REGISTRY)
@torch.no_grad()
def test_each_module_of_the_registry_is_matched_or_refused(path, name, caplog):
    module, inputs = experts_module(path, name), routed()
    original = copy.deepcopy(module)
    left = mx.quantize_model(nn.ModuleDict({"experts": module}), "mxfp4", experts=True)
    assert left.get("experts") == REFUSED.get(name)
    if name in REFUSED:
        assert REFUSED[name] in caplog.text
        assert_same_bytes(module.state_dict().values(), original.state_dict().values())
        return
    with RoundedProducts("mxfp4"):
        expected = original(*inputs)
    assert row_error(module(*inputs), expected) < 1e-4
    assert not list(module.parameters())


@pytest.mark.parametrize(
    ("activation", "ours"), [("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("relu", None), ("quick_gelu", None)]
)
def test_the_gate_is_found_from_what_it_computes(activation, ours):
    model = build("mixtral", hidden_act=activation)
    left = mx.quantize_model(model, experts=True)
    assert left.get("model.layers.0.mlp.experts") == (None if ours else GATE)
    assert {each.gating["activation"] for each in model.modules() if isinstance(each, MXExperts)} == {ours} - {None}


@pytest.mark.parametrize(
    ("model_type", "weights"),
    [
        ("gpt_oss", "mxfp4"),
        ("qwen3_moe", "mxfp4"),
        ("qwen2_moe", "mxfp8"),
        ("mixtral", "mxfp8"),
        ("granitemoe", "mxfp4"),
    ],
)
@torch.no_grad()
def test_a_model_matches_transformers_own(model_type, weights):
    model = build(model_type, torch.float32)
    expected, unquantized = oracle(model, (".experts", "_proj"), weights)(TOKENS).logits, model(TOKENS).logits
    left = mx.quantize_model(model, weights, experts=True)
    assert set(left.values()) == {"it is the output head", "it is a router"}
    assert row_error(model(TOKENS).logits, expected) < 1e-4 < row_error(unquantized, expected) / 10
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2, do_sample=False).shape == (2, 8)


@torch.no_grad()
def test_ignored_experts_keep_transformers_implementation():
    model = build("qwen3_moe", torch.float32)
    expected = oracle(model, ("layers.1.mlp.experts",), "mxfp4")(TOKENS).logits
    mx.quantize_model(model, "mxfp4", experts=True, ignore=["0.mlp.experts.*", "self_attn.*"])
    assert row_error(model(TOKENS).logits, expected) < 1e-4
    model.set_experts_implementation("batched_mm")
    assert row_error(model(TOKENS).logits, expected) < 1e-4


def test_experts_stay_by_default_with_a_warning_that_names_the_switch(caplog):
    model = build("mixtral")
    assert "experts=True" in mx.quantize_model(model)["model.layers.0.mlp.experts"]
    assert [each.levelname for each in caplog.records if "experts=True" in each.message] == ["WARNING"]
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    mx.quantize_model(model, "mxfp4", experts=True)
    assert mx.quantize_model(model, experts=True)["model.layers.0.mlp.experts"] == "its experts are MX already"


def test_refused_experts_are_an_error_in_strict_mode_and_nothing_changes():
    model = build("mixtral", intermediate_size=48)
    with pytest.raises(RuntimeError, match=r"strict mode.*down_proj's K=48 is not a multiple of 32"):
        mx.quantize_model(model, experts=True, strict=True)
    assert not any(isinstance(each, mx.MXLinear) for each in model.modules())


@pytest.mark.parametrize(
    "model_type",
    [
        "gpt_oss",
        pytest.param("qwen3_moe", marks=pytest.mark.full),
        pytest.param("mixtral", marks=pytest.mark.full),
        pytest.param("granitemoe", marks=pytest.mark.full),
    ],
)
@torch.no_grad()
def test_a_model_compiles_whole_and_once(model_type):
    mx.quantize_model(model := build(model_type, torch.float32, num_hidden_layers=1), "mxfp4", experts=True)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="mx_fusion", fullgraph=True)
    for tokens in (TOKENS, TOKENS[:, :5].clone()):
        torch._dynamo.mark_dynamic(tokens := tokens.clone(), 1)
        with (
            torch._dynamo.config.patch(error_on_recompile=True),
            torch._inductor.config.patch(fallback_by_default=True),
        ):
            logits = compiled(tokens, use_cache=False).logits
        assert row_error(logits, model(tokens, use_cache=False).logits) < 5e-3


@pytest.fixture
def folded(simulate):
    simulate("sm_90")
    mx.quantize_model(model := build("gpt_oss"), "mxfp4", experts=True)
    return model.model.layers[0].mlp.experts


def test_folded_experts_give_back_their_bytes_through_copies_and_casts(folded, simulate):
    inputs, file = routed(), io.BytesIO()
    state, out = copy.deepcopy(folded.state_dict()), folded(*inputs)
    assert folded.mx.layout == FOLDED and state["mx.gate_up_proj"].shape == (4, 192, 32)
    torch.save(folded, file)
    simulate("cpu")
    plain = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert (plain.mx.layout, plain.mx._residue) == ("row_major", None)
    simulate("sm_90")
    for other in (plain, copy.deepcopy(plain), folded.half()):
        assert_same_bytes(other.state_dict().values(), state.values())
        assert row_error(other(*inputs), out) < 5e-3
    assert folded.to("meta").mx._residue is None
    folded.to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(folded(*inputs), out)


def test_a_reload_keeps_every_address_and_refuses_an_expert_that_cannot_be_folded(folded):
    state, inputs = {key: each.roll(1, 0) for key, each in folded.state_dict().items()}, routed()
    state["mx.down_proj_scale"][2, :, 0] -= 20
    addresses, fresh = [each.data_ptr() for each in folded.buffers()], copy.deepcopy(folded)
    fresh.load_state_dict(state, assign=True)
    folded.load_state_dict(state)
    assert [each.data_ptr() for each in folded.buffers()] == addresses
    assert_same_bytes(folded.state_dict().values(), state.values())
    assert torch.equal(out := folded(*inputs), fresh(*inputs))

    state["mx.down_proj_scale"] = state["mx.down_proj_scale"].clone()
    state["mx.down_proj_scale"][1, 0, 0] += 20
    fresh.load_state_dict(state, assign=True)
    with pytest.raises(RuntimeError, match=r"folding down of expert 1 .* must stay folded"):
        folded.load_state_dict(state)
    assert (folded.mx.layout, fresh.mx.layout) == (FOLDED, MIXED) and torch.equal(folded(*inputs), out)
