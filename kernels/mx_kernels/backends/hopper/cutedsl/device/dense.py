"""The low-M GEMM of a dense layer, which may quantize its own input and may apply a gate to its result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync

from .access import global_tensor, global_vector, load_float
from .gates import Gate, act_mul
from .sizes import SEGMENT, STAGE_K, TILE_N, WARPS
from .streaming import E4M3, Block, Streamer, Tokens, warp_index


class Operands(NamedTuple):
    x: Int64
    x_scales: Int64
    """For a kernel that quantizes x itself, the weight's shifts."""
    weight: Int64
    row_scales: Int64
    bias: Int64
    bias_kind: Int32
    out: Int64
    m: Int32
    n: Int32
    """The columns of ``out``, which with a gate are half of the weight's rows."""
    k: Int32
    group_bits: Int32
    carry: Int32


class LowMGemm(Streamer):
    """The split, the pipeline depth and the grid are chosen at launch."""

    @cute.jit
    def __call__(
        self,
        x: Int64,
        x_scales: Int64,
        weight: Int64,
        row_scales: Int64,
        bias: Int64,
        bias_kind: Int32,
        out: Int64,
        m: Int32,
        n: Int32,
        k: Int32,
        group_bits: Int32,
        carry: Int32,
        split: Int32,
        stages: Int32,
        row_blocks: Int32,
        prefetch: Int32,
        shared_bytes: Int32,
        gate_kind: Int32,
        limit: Float32,
        slope: Float32,
        beta: Float32,
        stream: Any,
    ) -> None:
        x_map = (None, None) if cutlass.const_expr(self.quantizes) else self.tensor_map(x, m, k, self.tokens)
        maps = *x_map, *self.map_weight(weight, n, k)
        given = Operands(x, x_scales, weight, row_scales, bias, bias_kind, out, m, n, k, group_bits, carry)
        gate = Gate(gate_kind, limit, slope, beta)
        kernel = self.mx_cutedsl_gemm(self.make_mma(), *maps, given, gate, split, stages, prefetch)
        self.start(kernel, cute.ceil_div(m, self.tokens), split, row_blocks, shared_bytes, stream)

    @cute.kernel
    def mx_cutedsl_gemm(
        self,
        mma: cute.TiledMma,
        x_atom: Any,
        x_coordinates: Any,
        weight_atom: Any,
        weight_coordinates: Any,
        given: Operands,
        gate: Gate,
        split: Int32,
        stages: Int32,
        prefetch: Int32,
    ) -> None:
        n, piece = given.n * (1 + self.gated), cute.arch.block_idx_in_cluster()
        block = self.place(n, given.k, piece, split, split, stages, 1 << given.group_bits)
        self.make_barriers(block)
        cute.arch.griddepcontrol_launch_dependents()
        if warp_index() == WARPS:
            x_copy, tiles = self.x_copy(block, x_atom, x_coordinates), cute.ceil_div(given.n, TILE_N)
            first, stride = cute.arch.block_idx()[1], cute.arch.grid_dim()[1]
            weight = self.weight_source(block, given, weight_atom, weight_coordinates)
            self.produce(block, weight, first, tiles, stride, prefetch, x_copy)
            self.meet_cluster(block)
        else:
            self.meet_cluster(block)
            if cutlass.const_expr(self.quantizes):
                tokens, batch = Tokens(given.x, given.m, given.group_bits, given.carry), self.new_batch()
                self.begin_shifts(block, tokens, given.x_scales, batch)
                cute.arch.griddepcontrol_wait()
                self.read_values(block, tokens, batch, warp_index())
                self.quantize_tokens(block, tokens, given.x_scales, batch, None, False)
            else:
                cute.arch.griddepcontrol_wait()
            self.consume(block, mma, given, gate)

    def tensor_map(self, address: Int64, rows: Int32, k: Int32, box_rows: int) -> tuple[Any, Any]:
        """The atom that copies a stage of a row-major matrix of bytes, and that matrix's coordinates."""
        layout = cute.make_layout((rows, k), stride=(cute.assume(Int64(k), 16), 1))
        atom, coordinates = cpasync.make_tiled_tma_atom(
            cpasync.CopyBulkTensorTileG2SOp(),
            global_tensor(E4M3, address, layout, 16),
            self.swizzled(box_rows, STAGE_K, 1),
            (box_rows, STAGE_K),
        )
        return atom, coordinates

    def staged_copy(self, atom: Any, source: cute.Tensor, stages: cute.Tensor) -> tuple[Any, ...]:
        """The atom, its source by step, and its target by stage."""
        cpasync.prefetch_descriptor(atom)
        by_stage, by_step = cpasync.tma_partition(
            atom, 0, cute.make_layout(1), cute.group_modes(stages, 0, 2), cute.group_modes(source, 0, 2)
        )
        return atom, by_step, by_stage

    def x_copy(self, block: Block, atom: Any, coordinates: Any) -> tuple[Any, ...] | None:
        if self.quantizes:
            return None
        source = cute.local_tile(coordinates, (self.tokens, STAGE_K), (cute.arch.cluster_idx()[0], None))
        return self.staged_copy(atom, source, self.staged(block.x, self.tokens, STAGE_K))

    def map_weight(self, weight: Int64, n: Int32, k: Int32) -> tuple[Any, Any]:
        """A packed weight needs no tensor map."""
        return None, None

    def weight_source(self, block: Block, given: Operands, atom: Any, coordinates: Any) -> Any:
        """What ``load_weights`` takes."""
        return given.weight

    def row_scale(self, given: Operands, row: Int32) -> Float32:
        return global_vector(Float32, given.row_scales)[row]

    @cute.jit
    def consume(self, block: Block, mma: cute.TiledMma, given: Operands, gate: Gate) -> None:
        thread, warp, m, n = cute.arch.thread_idx()[0], warp_index(), given.m, given.n
        segments = cute.ceil_div(given.k, SEGMENT)
        scales = global_tensor(Float32, given.x_scales, cute.make_layout((m, segments), stride=(Int64(segments), 1)))
        result = global_tensor(self.dtype, given.out, cute.make_layout((m, n), stride=(Int64(n), 1)))
        token = cute.arch.cluster_idx()[0] * self.tokens + thread % 4 * 2
        stage, phase = Int32(0), Int32(0)
        for tile in range(cute.arch.block_idx()[1], cute.ceil_div(n, TILE_N), cute.arch.grid_dim()[1], unroll=1):
            row = tile * TILE_N + warp * 16 + thread % 32 // 4
            rows = [cutlass.min(row + index % 2 * 8, n - 1) + index // 2 * n for index in range(2 + 2 * self.gated)]
            factors = [self.row_scale(given, each) for each in rows]
            offsets = [load_float(given.bias, given.bias_kind, each) for each in rows]
            totals = cute.make_rmem_tensor((self.tokens // 2, 1 + self.gated), Float32)
            for side in cutlass.range_constexpr(1 + self.gated):
                if cutlass.const_expr(self.quantizes):
                    stage, phase = self.multiply_own(block, mma, totals[None, side], given.group_bits, stage, phase)
                else:
                    stage, phase = self.multiply(block, mma, totals[None, side], scales, token, stage, phase)
            if block.parts > 1:
                self.add_parts(block, totals)
            if warp % block.parts == block.part:
                self.finish(totals, factors, offsets, gate)
                self.store(totals, result, token, row)

    def finish(self, totals: cute.Tensor, factors: Sequence[Float32], offsets: Sequence[Float32], gate: Gate) -> None:
        """Leaves the results in the first total. A gate sees its operands rounded, as if they had been stored."""
        for index in range(self.sums):
            row = index // (self.tokens // 2) * 2 + index // 2 % 2
            value = totals[index] * factors[row] + offsets[row]
            totals[index] = value.to(self.dtype).to(Float32) if self.gated else value
        if self.gated:
            act_mul(gate, totals[None, 0], totals[None, 1])

    @cute.jit
    def store(self, totals: cute.Tensor, result: cute.Tensor, token: Int32, row: Int32) -> None:
        for index in cutlass.range_constexpr(self.tokens // 2):
            at = (token + index // 4 * 8 + index % 2, row + index // 2 % 2 * 8)
            if (at[0] < result.shape[0]) & (at[1] < result.shape[1]):
                result[at] = totals[index].to(self.dtype)
