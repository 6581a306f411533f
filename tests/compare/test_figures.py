"""The statistics of a comparison, its text, and the configs that it cuts."""

import unicodedata

import numpy as np
import pytest
import torch

from fusion_passes.compare import accuracy, credentials, random_config, report, speed, text
from fusion_passes.compare.scores import TOP, Position


def likeliest(logprobs):
    values, tokens = logprobs.topk(TOP)
    return dict(zip(tokens.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize(("noise", "least"), [(0.1, 0.85), (1, 0.85), (8, 0.3)])
def test_kl_from_the_likeliest_tokens_is_near_the_whole_vocabularys(noise, least):
    logits = 5 * torch.randn(200, 5000, dtype=torch.float64)
    p, q = logits.log_softmax(-1), (logits + noise * torch.randn_like(logits)).log_softmax(-1)
    exact = (p.exp() * (p - q)).sum(-1).mean().item()
    estimate = np.mean([accuracy.kl(likeliest(a), likeliest(b)) for a, b in zip(p, q, strict=True)])
    assert least * exact < estimate <= exact


def test_kl_sees_two_sides_that_share_no_likely_token():
    p = torch.cat([torch.tensor([20.0]), torch.full((19,), 5.0), torch.zeros(980)]).log_softmax(0)
    assert accuracy.kl(likeliest(p), likeliest(p.flip(0))) > 10


def test_a_tie_for_the_top_token_agrees_and_an_interval_is_over_passages():
    tie, first, second = ({0: np.log(a), 1: np.log(1 - a)} for a in (0.5, 0.9, 0.1))

    def scores(*kinds):
        return [[Position(0, each)] * 100 for each in kinds for _ in range(8)]

    assert accuracy.distance(scores(tie, tie), scores(first, second)).agreement == (1, 1, 1)
    found = accuracy.distance(scores(first, first), scores(first, second))
    assert found.agreement == pytest.approx((0.5, 0.25, 0.75))  # As for 16 tosses of a coin, not 1,600.
    assert found.kl_p99.value == pytest.approx(0.8 * np.log(9))
    assert (found.perplexity.value, found.perplexity_ratio.value) == pytest.approx((1 / 0.3, 3))


def cells(gain, between, count, servers=2):
    """Servers differ by ``between``, and the rounds of each by 2%."""
    random = np.random.default_rng(0)
    noise = np.exp(random.normal(0, between, (count, 2, servers, 1)) + random.normal(0, 0.02, (count, 2, servers, 3)))
    return [speed.compare(1, "mean_tpot_ms", stock, ours / gain, 0.02) for stock, ours in noise]


@pytest.mark.parametrize("between", [0, 0.02, 0.1])
def test_noise_is_called_noise(between):
    found = cells(1, between, 1000)
    assert np.mean([each.gain.low < 1 < each.gain.high for each in found]) > 0.94
    assert np.mean([each.reading == "slower" for each in found]) < 0.02


@pytest.mark.parametrize(("gain", "reading"), [(1.25, "faster"), (0.8, "slower")])
def test_a_real_difference_is_found(gain, reading):
    assert np.mean([each.reading == reading for each in cells(gain, 0.01, 200)]) > 0.95


def test_a_pass_says_what_the_noise_could_hide():
    cell = speed.compare(1, "output_throughput", [[90], [110]], [[100], [80]], 0.02)
    assert cell.reading == "level"
    assert "The noise could hide a gain as low as 0.47" in report.Verdict([cell], {}, 0.05).summary()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    content = "\n".join(["Zoë paid 5 € in 東京."] * 20)
    saved = unicodedata.normalize("NFD", content).replace(" €", "\xa0€").replace("\n", " \n")
    (path := tmp_path / "text").write_text(saved + "\n\n", encoding, newline=newline)
    assert text.read(path, 8) == content


@pytest.mark.parametrize(("data", "cause"), [("Zoë ".encode("cp1252") * 99, "save it as UTF-8"), (b"", "0 characters")])
def test_an_unusable_text_is_named(tmp_path, data, cause):
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=f"{path} .*{cause}"):
        text.read(path, 8)


def test_the_bundled_text_fills_the_default_passages_and_a_short_one_is_refused():
    assert len(text.bundled()) > 5 * 32 * text.LONGEST
    with pytest.raises(ValueError, match="255 tokens, too few for 8 passages"):
        text.cut(range(255), 8)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--api-key a b -tp 2 --hf-tok=c -O3", "--api-key *** *** -tp 2 --hf-tok=*** -O3"),
        ('--watermark-config {"key":123,"n":4}', '--watermark-config {"key":***,"n":4}'),
        ("--watermark-config.key 1 -sc.hf_token=a", "--watermark-config.key *** -sc.hf_token=***"),
        (r'--x={"s3_secret_access_key":"a\"b","n":"c"}', '--x={"s3_secret_access_key":"****","n":"c"}'),
        (
            "--x redis://me:pw@host/a@b --y=s3://a?access_token=b&c",
            "--x redis://*****@host/a@b --y=s3://a?access_token=*&c",
        ),
        ("--tokenizer a --ssl-keyfile b -sc.num_speculative_tokens=3", None),
    ],
)
def test_only_the_credentials_among_flags_are_hidden(given, shown):
    assert credentials.hide_in_flags(given.split()) == (shown or given).split()


def test_a_log_loses_its_credentials_while_it_is_written(tmp_path):
    with (log := tmp_path / "log").open("wb", buffering=0) as file:
        file.write("█ {'password': 'é b', 'n': 1} Config(api_key='c')\n".encode())
        credentials.hide_in_log(log)
        file.write(b"more")
    assert log.read_text("utf-8") == "█ {'password': '****', 'n': 1} Config(api_key='*')\nmore"


def test_cutting_layers_cuts_every_field_that_describes_them():
    fields = {
        "num_hidden_layers": (6, 3),
        "num_nextn_predict_layers": (1, 1),
        "layer_types": (list("ababab"), list("aba")),
        "no_rope_layers": ([1, 1, 0, 1, 1, 0], [1, 1, 0]),
        "compress_ratios": ([0, 4, 8, 4, 8, 4, 1], [0, 4, 8, 1]),
        "hybrid_override_pattern": ("ME*ME*", "ME*"),
        "model_type": ("sixsix", "sixsix"),
        "per_layer_config": ({"01": {"head_dim": 8}, "05": {"head_dim": 8}}, {"01": {"head_dim": 8}}),
        "num_kv_shared_layers": (4, 1),
        "full_attn_idxs": ([2, 5], [2]),
        "mlp_only_layers": ([0, 3], [0]),
        "engram_layer_ids": ([1, 4], [1]),
        "engram_num_embeddings": ([100, 200], [100]),
        "candidate_source_layer_id": (4, -1),
        "linear_attn_config": ({"kda_layers": [1, 3, 4]}, {"kda_layers": [1, 3]}),
        "eos_token_id": ([9, 8, 7, 6, 5, 4], [9, 8, 7, 6, 5, 4]),
    }
    before, after = ({name: each[at] for name, each in fields.items()} for at in (0, 1))
    config = {"text_config": before, "vision_config": {"num_hidden_layers": 6}}
    random_config.keep_layers(config, 3)
    assert config == {"text_config": after, "vision_config": {"num_hidden_layers": 6}}


def test_a_config_that_only_lists_its_layers_can_be_cut():
    random_config.keep_layers(config := {"layers_block_type": ["mamba", "moe", "attention"]}, 2)
    assert config == {"layers_block_type": ["mamba", "moe"], "num_hidden_layers": 2}


def test_a_folders_config_comes_with_its_code_and_nothing_else(tmp_path):
    for name in ("config.json", "hf_quant_config.json", "configuration_x.py", "model.safetensors", ".env"):
        (tmp_path / name).write_text("{}")
    random_config.write(str(tmp_path), None, tmp_path / "copy")
    copied = {each.name for each in (tmp_path / "copy").iterdir()}
    assert copied == {"config.json", "hf_quant_config.json", "configuration_x.py"}
