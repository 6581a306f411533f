"""``mx-fusion compare`` against vLLM's own parser, load generator, loader and server."""

import json
import sys

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fusion_passes.compare import server
from tests.compare import stand_in
from tests.compare.harness import Harness
from tests.vllm_plugin import cases, moe_cases

OPS = ["+rms_norm", "+act_mul_and_quant"]
full = pytest.mark.full


@pytest.fixture
def model(tmp_path):
    """A config and a tokenizer, whose words are the numbers that the toy model knows."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=stand_in.VOCABULARY, architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder := tmp_path / "model")
    words = Tokenizer(models.WordLevel({str(each): each for each in range(stand_in.VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("63 $A", special_tokens=[("63", stand_in.BOS)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param(["--compilation-config", json.dumps({"custom_ops": OPS})], marks=full),
        pytest.param(["-cc.custom_ops+", "+rms_norm"], marks=full),
        pytest.param(["--compilation_config", '{"custom_ops": ["+rms_norm", "-act_mul_and_quant"]}'], marks=full),
        pytest.param(["-O3", f"-cc={json.dumps({'custom_ops': OPS})}", "--served-model-name", "a", "b"], marks=full),
        ["--config", "serve.yaml"],
    ],
)
def test_only_the_toggle_and_the_address_are_changed_however_the_flags_are_spelled(hopper, model, spelling):
    passes = {"post_grad_custom_post_pass": "fusion_passes.vllm_pass"}
    stated = {"compilation-config": {"custom_ops": OPS, "inductor_passes": passes, "cache_dir": "c"}, "uds": "socket"}
    (path := model / "serve.yaml").write_text(json.dumps(stated))
    flags = ["--host", "0.0.0.0", "--port=80", "--api-key", "k", "--ssl-keyfile", "f", "--max-model-len", "96"]
    flags += ["--log-level", "ERROR", "--logging-config.formatter=json", "--enable-log-requests", "--max-logprobs", "5"]
    flags += ["--middleware", "auth.Check", "--kv-events-config.enable_kv_cache_events", "true"]
    words = [str(model), *(str(path) if word == path.name else word for word in spelling), *flags]
    both = {"rms_norm": True, "address": ("127.0.0.1", 1234, None, None, None), "max_model_len": 96}
    both |= {"shared": ("", None, []), "log": ("INFO", "text", False), "max_logprobs": 20}
    assert hopper.call("comparing:parse", words) == [both | {"switched on": (ours, ours)} for ours in (False, True)]


@full
@pytest.mark.parametrize(
    "flags",
    [
        "--headless",
        "--grpc",
        "--api-server-count 0",
        "--logprobs-mode raw_logits",
        "--nnodes 2 -tp 2",
        "--data-parallel-rank 0 -dp 2",
        "--data-parallel-size-local 1 -dp 2",
        '--kv-transfer-config {"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}',
        "--max-model-len 95",
    ],
)
def test_flags_that_leave_nothing_to_measure_are_refused(hopper, model, flags):
    flag = flags.split()[0]
    remedy = "raise" if flag == "--max-model-len" else "drop"
    assert hopper.call("comparing:parse", [str(model), *flags.split()]).endswith(f"{remedy} {flag}")


def test_vllm_bench_sends_the_load_that_was_asked_for(hopper, tmp_path):
    rounds = hopper.call("comparing:load", tmp_path, ["--journal", str(journal := tmp_path / "journal")])
    assert all(each > 0 for figures in rounds for each in figures.values())
    _, *events = map(json.loads, journal.read_text().splitlines())
    assert [(each["path"], each["key"]) for each in events] == [("/v1/completions", None)] * 12
    requests = [each["request"] for each in events]
    assert {(len(each["prompt"]), each["max_tokens"], each["ignore_eos"]) for each in requests} == {(8, 4, True)}
    assert {token for each in requests for token in each["prompt"]} == {5, 9, 40}


@full
def test_vllm_benchs_failed_requests_are_an_error(hopper, tmp_path):
    flags = ["--journal", str(tmp_path / "journal"), "--stock-fault", "load:refuse"]
    with pytest.raises(RuntimeError, match="failed 6 of 6 requests: Internal Server Error"):
        hopper.call("comparing:load", tmp_path, flags)


@full
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (moe_cases.MoeCase, {"format": "mxfp4"}),
        (moe_cases.MoeCase, {"format": "nvfp4"}),
        (moe_cases.MoeCase, {"format": "nvfp4", "source": "modelopt"}),
        (cases.Case, {"format": "mxfp8", "source": "online"}),
    ],
)
def test_random_weights_run_on_our_kernels_in_strict_mode(hopper, kind, fields):
    settings = {"MX_FUSION_STRICT": "1", "MX_FUSION_ACTIVATIONS": "mxfp8"}
    case = kind(**fields, engine={"load_format": "dummy"}, environment=settings, rows=(3,))
    result = hopper.call("comparing:run_with_random_weights", case, hopper.folder)
    assert 0.5 < result.outputs[3].std() < 2


@full
def test_whole_servers_with_a_toy_model(model, tmp_path, monkeypatch, capsys):
    compare = Harness(tmp_path, monkeypatch, capsys)
    monkeypatch.setattr(server, "COMMAND", (sys.executable, "-m", "tests.vllm_plugin.simulator.serving"))
    (text := tmp_path / "text").write_text(" ".join(str(each * each % 61) for each in range(320)))
    compare.flags = []
    assert compare("--text", text, "--loads", 2, "--rounds", 1, "--margin", 100, model=model) == 0, compare.err
    assert "Ours: the pass is installed" in compare.out
    for phase, tokens in (("prefill", 8 * 40), ("decode", 8 * 20)):
        stock, ours = (compare.results()["accuracy"][phase][side] for side in ("stock", "ours"))
        assert ours["tokens"] == tokens and 1e-3 < ours["kl_mean"]["value"] < 1e-2
        assert (stock["kl_mean"]["value"], stock["agreement"]["value"]) == pytest.approx((0, 1), abs=1e-6)
