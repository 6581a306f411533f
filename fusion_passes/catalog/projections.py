"""A decoder's linear layers as vLLM builds them, from its configuration."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fusion_passes.catalog import expert_layers, families
from fusion_passes.catalog.configs import is_family, size
from mx_kernels.spec.formats import BLOCK, ceil_div, round_up

_LABELS = {"qkv_proj": "qkv", "o_proj": "o", "gate_up_proj": "gate_up", "down_proj": "down"}


@dataclass(frozen=True)
class Linear:
    """One rank's shard. The shape is None for a block whose layers we do not know."""

    name: str
    shape: tuple[int, int] | None
    after: str | None = None
    """What comes before it that may be fused: "norm" or "act"."""
    parts: tuple[tuple[str, int], ...] = ()
    """The checkpoint's matrices that it joins, each with its N."""
    bypass: str | None = None
    """Why vLLM would not call our kernel for it on Hopper."""
    kind: str | None = None
    """The word by which ``MX_FUSION_QUANTIZE`` names it."""

    @property
    def label(self) -> str:
        last = self.name.rpartition(".")[2]
        return "shared " * ("shared" in self.name) + _LABELS.get(last, last)

    @property
    def weights(self) -> int:
        return self.shape[0] * self.shape[1] if self.shape else 0

    def padded(self) -> "Linear":
        """With a K that our kernels take. An input that must be padded for that is not fused."""
        if self.shape is None or self.shape[1] % BLOCK == 0:
            return self
        return replace(self, shape=(self.shape[0], round_up(self.shape[1], BLOCK)), after=None)

    def unmerged(self) -> list["Linear"]:
        parent, k = self.name.rpartition(".")[0], self.shape[1] if self.shape else 0
        return [Linear(f"{parent}.{name}", (n, k), self.after) for name, n in self.parts] or [self]


def _joined(name: str, k: int, **parts: int) -> Linear:
    return Linear(name, (sum(parts.values()), k), "norm", tuple(parts.items()))


def _share(total: int, tp: int, what: str) -> int:
    if total % tp:
        raise ValueError(f"tp={tp} does not divide {what.format(total)}")
    return total // tp


def _heads(config: Any, tp: int, field: str = "num_attention_heads") -> int:
    return _share(size(config, field, needed=True), tp, "{} heads")


def _key_heads(config: Any, tp: int) -> int:
    """Where there are fewer than ranks, each has as many ranks as the next."""
    total = size(config, "num_key_value_heads", "num_attention_heads")
    return 1 if tp % total == 0 else _share(total, tp, "{} key and value heads")


def head_size(config: Any) -> int:
    return size(config, "head_dim") or size(config, "hidden_size") // size(config, "num_attention_heads", needed=True)


def _attention(config: Any, index: int, hidden: int, tp: int) -> Iterator[Linear]:
    heads, head = _heads(config, tp), head_size(config)
    shared, value = _key_heads(config, tp), size(config, "v_head_dim") or head
    q, kv = heads * head, shared * head
    parts = {"q_proj": q * (1 + is_family(config, "qwen3_next", "qwen3_5")), "k_proj": kv, "v_proj": shared * value}
    if is_family(config, "minimax_m3") and config.layer_types[index] != "full_attention":
        parts |= {"index_q_proj": kv, "index_k_proj": head}
    yield replace(_joined("qkv_proj", hidden, **parts), kind="attention")
    if is_family(config, "afmoe"):
        yield Linear("gate_proj", (q, hidden), "norm")
    yield Linear("o_proj", (hidden, heads * value), kind="attention")


def _indexer(config: Any) -> Linear:
    width = size(config, "index_n_heads", needed=True) * size(config, "index_head_dim", needed=True)
    return Linear("indexer.wq_b", (width, size(config, "q_lora_rank", needed=True)), "norm")


def _latent_attention(config: Any, hidden: int, tp: int) -> Iterator[Linear]:
    fields = "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"
    (latent, plain, value), rotary = (
        (size(config, each, needed=True) for each in fields),
        size(config, "qk_rope_head_dim"),
    )
    heads = _heads(config, tp)
    if rank := size(config, "q_lora_rank"):
        yield _joined("fused_qkv_a_proj", hidden, q_a_proj=rank, kv_a_proj_with_mqa=latent + rotary)
    else:
        yield Linear("kv_a_proj_with_mqa", (latent + rotary, hidden), "norm")
    yield Linear("q_b_proj" if rank else "q_proj", (heads * (plain + rotary), rank or hidden), "norm")
    yield Linear("kv_b_proj", (heads * (plain + value), latent), "norm")
    yield Linear("o_proj", (hidden, heads * value))
    if size(config, "index_topk"):
        yield _indexer(config)


def _deepseek_v4_attention(config: Any, index: int, hidden: int, tp: int) -> Iterator[Linear]:
    fields = "q_lora_rank", "head_dim", "o_lora_rank", "o_groups"
    (rank, head, out, groups), heads = (size(config, each, needed=True) for each in fields), _heads(config, tp)
    yield _joined("fused_wqa_wkv", hidden, wq_a=rank, wkv=head)
    yield Linear("wq_b", (heads * head, rank))
    batched = "vLLM multiplies it group by group, with a kernel of its own"
    width = _share(groups, tp, "{} groups of heads") * out
    yield Linear("wo_a", (width, heads * tp * head // groups), bypass=batched)
    yield Linear("wo_b", (hidden, width))
    sources, ratios = (getattr(config, each, None) for each in ("index_source_layer_ids", "compress_ratios"))
    kinds = getattr(config, "layer_types", None)
    is_sparse = ratios[index] == 4 if ratios else kinds and kinds[index] == "compressed_sparse_attention"
    if index in sources if sources else is_sparse:
        yield _indexer(config)


def _gated_delta_net(config: Any, hidden: int, tp: int) -> Iterator[Linear]:
    heads = _heads(config, tp, "linear_num_value_heads")
    keys = _heads(config, tp, "linear_num_key_heads") * size(config, "linear_key_head_dim", needed=True)
    values = heads * size(config, "linear_value_head_dim", needed=True)
    first = _joined("in_proj_qkvz", hidden, in_proj_qkv=2 * keys + values, in_proj_z=values)
    second = _joined("in_proj_ba", hidden, in_proj_b=heads, in_proj_a=heads)
    yield from (replace(each, parts=()) if is_family(config, "qwen3_next") else each for each in (first, second))
    yield Linear("out_proj", (hidden, values))


def _mamba2(config: Any, hidden: int, tp: int) -> Iterator[Linear]:
    heads, groups = _heads(config, tp, "mamba_num_heads"), ceil_div(size(config, "n_groups", needed=True), tp)
    inner = heads * size(config, "mamba_head_dim", needed=True)
    yield Linear(
        "in_proj", (2 * inner + 2 * groups * size(config, "ssm_state_size", needed=True) + heads, hidden), "norm"
    )
    yield Linear("out_proj", (hidden, inner))


def _mlp(config: Any, hidden: int, width: int, tp: int) -> Iterator[Linear]:
    width = _share(width, tp, "an intermediate size of {}")
    if families.activation(config).endswith("_no_mul"):
        yield Linear("up_proj", (width, hidden), "norm")
    else:
        yield _joined("gate_up_proj", hidden, gate_proj=width, up_proj=width)
    yield Linear("down_proj", (hidden, width), "act")


def _beside_experts(config: Any, hidden: int, tp: int) -> Iterator[Linear]:
    """The shared experts, which vLLM joins into one, and the projections to and from a latent width."""
    count = size(config, "n_shared_experts", "num_shared_experts", "moe_num_shared_experts") + is_family(
        config, "llama4"
    )
    whole = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"
    if width := size(config, *whole) or count * expert_layers.width(config):
        yield from _under(families.names(config).shared, _mlp(config, hidden, width, tp))
    if (latent := expert_layers.hidden(config)) != hidden:
        is_nemotron = is_family(config, "nemotron_h")
        yield Linear("fc1_latent_proj" if is_nemotron else "routed_expert_down_proj", (latent, hidden))
        yield Linear("fc2_latent_proj" if is_nemotron else "routed_expert_up_proj", (hidden, latent))


def _under(parent: str, layers: Iterator[Linear]) -> Iterator[Linear]:
    return (replace(each, name=f"{parent}.{each.name}") for each in layers)


def _block(config: Any, index: int, kind: str, tp: int) -> Iterator[Linear]:
    hidden, names = size(config, "hidden_size", needed=True), families.names(config)
    if kind == "mlp":
        width = size(config, "dense_intermediate_size", "intermediate_size_mlp", "intermediate_size", needed=True)
        yield from _under(names.mlp, _mlp(config, hidden, width, tp))
    elif kind == "moe":
        yield from _under(names.moe, _beside_experts(config, hidden, tp))
    elif kind == "linear_attention" and size(config, "linear_num_value_heads"):
        yield from _under("linear_attn", _gated_delta_net(config, hidden, tp))
    elif kind == "mamba" and is_family(config, "nemotron_h"):
        yield from _under(names.mixer, _mamba2(config, hidden, tp))
    elif kind != "attention":
        size(config, "num_attention_heads", needed=True)
        yield Linear(f"{kind if kind == 'conv' else names.mixer}.in_proj", None)
    elif is_family(config, "deepseek_v4"):
        yield from _under(names.attention, _deepseek_v4_attention(config, index, hidden, tp))
        if index in (getattr(config, "engram_layer_ids", None) or ()):
            k = (config.engram_max_ngram_size - 1) * config.engram_n_heads * config.engram_head_dim
            yield Linear("engram.wkv", (hidden * (config.hc_mult + 1) // tp, k))
    elif size(config, "kv_lora_rank"):
        yield from _under(names.attention, _latent_attention(config, hidden, tp))
    else:
        yield from _under(names.attention, _attention(config, index, hidden, tp))


def linears(config: Any, tp: int, merged: bool = True, splits_tokens: bool = False) -> Iterator[Linear]:
    """The layers on one of ``tp`` ranks, but for routers. vLLM merges q, k and v, and gate and up."""
    whole = families.whole_blocks(config) if splits_tokens else ()
    for index, kind, own in families.blocks(config):
        for each in _under(f"model.layers.{index}", _block(own, index, kind, 1 if kind in whole else tp)):
            yield from [each] if merged else each.unmerged()


def output_head(config: Any, tp: int) -> Linear:
    """vLLM pads the vocabulary."""
    rows = _share(round_up(size(config, "vocab_size", needed=True), 64), tp, "a padded vocabulary of {}")
    return Linear("lm_head", (rows, size(config, "hidden_size", needed=True)), kind="head")


def of_config(config: Any, tp: int, merged: bool = True) -> dict[str, tuple[int, int]]:
    """N and K of each kind of projection, in the last layer that has it."""
    return {each.label: each.shape for each in linears(config, tp, merged) if each.shape}
