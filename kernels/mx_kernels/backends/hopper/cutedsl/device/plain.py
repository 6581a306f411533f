"""The low-M GEMM of 16-bit operands.

A weight stays row-major, since cuBLAS reads the same copy at larger M. So it comes through a tensor map, as tokens do.
To the pipeline both are matrices of bytes, and K counts those.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from .dense import LowMGemm, Operands
from .sizes import STAGE_K, TILE_N
from .streaming import EVICT_FIRST, Block


class PlainGemm(LowMGemm):
    def __init__(self, weights: str, tokens: int, half: bool, gated: bool, quantizes: bool) -> None:
        super().__init__(weights, tokens, half, gated, quantizes)
        self.operand = self.dtype

    def make_mma(self) -> cute.TiledMma:
        shape, major = (TILE_N, self.tokens, 16), OperandMajorMode.K
        return cute.make_tiled_mma(
            warpgroup.MmaF16BF16Op(self.dtype, Float32, shape, warpgroup.OperandSource.SMEM, major, major)
        )

    def map_weight(self, weight: Int64, n: Int32, k: Int32) -> tuple[Any, Any]:
        return self.tensor_map(weight, n, k, TILE_N)

    def weight_source(self, block: Block, given: Operands, atom: Any, coordinates: Any) -> Any:
        tiles = cute.local_tile(coordinates, (TILE_N, STAGE_K), (None, None))
        return self.staged_copy(atom, tiles, self.staged(block.weights, TILE_N, STAGE_K))

    @cute.jit
    def load_weights(self, block: Block, weight: Any, stage: Int32, tile: Int32, step: Int32) -> None:
        barrier = block.full + stage
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, self.slot_bytes + self.tokens * STAGE_K)
        source, target = weight[1][None, tile, step], weight[2][None, stage]
        cute.copy(weight[0], source, target, tma_bar_ptr=barrier, cache_policy=Int64(EVICT_FIRST))

    def prefetch_weights(self, block: Block, weight: Any, tile: Int32, step: Int32) -> None:
        cute.prefetch(weight[0], weight[1][None, tile, step])

    def row_scale(self, given: Operands, row: Int32) -> Float32:
        return Float32(1)

    def token_scale(self, scales: cute.Tensor, token: Int32, segment: Int32) -> Float32:
        return Float32(1)
