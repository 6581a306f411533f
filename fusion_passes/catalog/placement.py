"""Each layer of a model with its scheme, and why it stays with vLLM if it does."""

from collections.abc import Iterator
from dataclasses import dataclass

from fusion_passes import schemes
from fusion_passes.catalog import configs, expert_layers, families, projections
from fusion_passes.catalog.projections import Linear
from fusion_passes.schemes import Refusal, Scheme
from mx_kernels.plan.options import Options

AT_LOAD = Scheme("mxfp8", "undeclared")
"""That of a layer which ``MX_FUSION_QUANTIZE`` converts."""


@dataclass(frozen=True)
class Placed:
    """A linear layer, or a layer of experts if ``linear`` is None."""

    name: str
    scheme: Scheme
    refusal: Refusal | None
    linear: Linear | None = None
    in_experts: int = 0

    @property
    def weights(self) -> int:
        """How many it has on one rank, or 0 if that is not known."""
        return self.linear.weights if self.linear else self.in_experts


class Model:
    """A config, and the GPUs over which vLLM spreads the model."""

    def __init__(self, name: str, tp: int = 1, dp: int = 1, expert_parallel: bool = False, merged: bool = True) -> None:
        self.file = configs.read_config(name)
        self.config, self.quantization = configs.decoder(self.file), schemes.read(self.file)
        self.tp, self.ranks, self.expert_parallel, self.merged = tp, tp * dp, expert_parallel, merged

    @property
    def formats(self) -> list[str]:
        """The formats of ours that the checkpoint holds, as the kernels name them."""
        return list(dict.fromkeys(each.format for each in self.quantization.schemes if each.is_supported))

    @property
    def is_tied(self) -> bool:
        return bool(self.file.get("tie_word_embeddings", getattr(self.config, "tie_word_embeddings", False)))

    def holds(self, weights: str) -> bool:
        """To a user, every kind of FP8 is "fp8"."""
        return any(weights in (each.weights, each.format) for each in self.quantization.schemes if each.is_supported)

    def _assumed(self, weights: str | None) -> Scheme | None:
        return None if weights is None or self.holds(weights) else Scheme.of(weights)

    def dense(self, arch: str, options: Options, weights: str | None = None) -> Iterator[Placed]:
        """With ``weights`` that the checkpoint does not hold, every layer is taken to be quantized to them at load."""
        splits_tokens = self.expert_parallel and self.ranks > self.tp
        shards = projections.linears(self.config, self.tp, self.merged, splits_tokens)
        for each, whole in zip(shards, projections.linears(self.config, 1, self.merged), strict=True):
            parts = [name for name, _ in each.parts]
            scheme = self._assumed(weights) or self.quantization.dense(each.name, parts=parts)
            self._check_blocks(each, whole, scheme)
            if self._is_asked_for(each.kind, scheme, options):
                yield self._at_load(each)
                continue
            refusal = schemes.dense_refusal(scheme, arch, options, sizes=each.shape[1:] if each.shape else ())
            if refusal is None and each.bypass and arch == "sm_90":
                refusal = Refusal(each.bypass, is_fallback=False)
            yield Placed(each.name, scheme, refusal, each if refusal else each.padded())

    def _check_blocks(self, shard: Linear, whole: Linear, scheme: Scheme) -> None:
        if not (scheme.block and shard.shape and whole.shape and self.merged and families.is_checked(self.config)):
            return
        if (k := shard.shape[1]) < whole.shape[1] and k % scheme.block[1]:
            raise ValueError(
                f"vLLM cannot load this with tp={self.tp}, which leaves {shard.name} {k} input features, "
                f"in blocks of {scheme.block[1]}"
            )

    def _is_asked_for(self, kind: str | None, scheme: Scheme, options: Options) -> bool:
        """The setting applies in vLLM only."""
        return self.merged and kind in options.quantize and scheme.weights == schemes.UNQUANTIZED.weights

    def _at_load(self, layer: Linear) -> Placed:
        refusal = schemes.quantize_refusal(layer.shape[1] if layer.shape else 0, layer.kind == "head" and self.is_tied)
        return Placed(layer.name, schemes.UNQUANTIZED if refusal else AT_LOAD, refusal, layer)

    def head(self, arch: str, options: Options) -> Iterator[Placed]:
        """It is listed only where it is quantized, or ``MX_FUSION_QUANTIZE`` names it."""
        if self._is_asked_for("head", scheme := self.quantization.dense("lm_head"), options):
            yield self._at_load(projections.output_head(self.config, self.tp))
        elif scheme.is_supported and self.merged and not self.is_tied:
            layer = projections.output_head(self.config, self.tp)
            refusal = schemes.dense_refusal(scheme, arch, options, sizes=[configs.size(self.config, "hidden_size")])
            left = Refusal("it is an output head", is_fallback=False)
            yield Placed(layer.name, scheme, left if scheme.weights == "nvfp4" else refusal, layer)

    def experts(self, arch: str, options: Options, weights: str | None = None) -> Iterator[Placed]:
        if not families.expert_count(self.config):
            return
        names, activation = families.names(self.config), families.activation(self.config)
        sizes = expert_layers.hidden(self.config), expert_layers.shard(self.config, self.ranks, self.expert_parallel)
        for index in (index for index, kind, _ in families.blocks(self.config) if kind == "moe"):
            name = f"model.layers.{index}.{names.experts}"
            scheme = self._assumed(weights) or self.quantization.experts(name, parts=names.matrices)
            refusal = schemes.experts_refusal(scheme, arch, options, activation=activation, sizes=sizes)
            yield Placed(name, scheme, refusal, None, expert_layers.weights_on_a_rank(self.config, self.ranks))

    def layers(self, arch: str, options: Options, weights: str | None = None) -> Iterator[Placed]:
        yield from self.dense(arch, options, weights)
        yield from self.experts(arch, options, weights)
        yield from self.head(arch, options)
