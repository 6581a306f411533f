"""A layer of experts for very few tokens, in two launches. Nothing is sorted: each pair streams its own expert.

- In gate_up, a cluster has one row tile of one pair. It quantizes the token, and applies the gate.
- In down, a cluster has one row tile of one token, and its blocks share out the token's slots. It quantizes each slot's
  input, and adds their weighted results in order.

Gate_up lets down start only once it has itself waited for the kernels before. So down can read the routing, and fetch
its weights, while gate_up runs.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from . import gates
from .access import evaluate, global_vector, load_float, ptx, shared_vector
from .gates import Gate
from .sizes import HEADER_BYTES, RCEIL_CARRY, TILE_N, WARPS
from .streaming import Block, Streamer, Tokens, warp_index


class Routing(NamedTuple):
    ids: Int64
    expert_map: Int64
    weights: Int64
    id_bytes: Int32
    map_bytes: Int32
    weight_kind: Int32
    experts: Int32
    mapped: Int32
    top_k: Int32
    weight_on_input: Int32


class Matrix(NamedTuple):
    """One of the two GEMMs."""

    x: Int64
    weight: Int64
    scales: Int64
    bias: Int64
    out: Int64
    scale_stride: Int32
    n: Int32
    k: Int32
    split: Int32
    stages: Int32
    prefetch: Int32
    trigger: Int32


@cute.jit
def _load_index(address: Int64, size: Int32, index: Int32, count: Int32) -> Int32:
    """An int32 or an int64, or -1 unless it is below ``count``. Down has not waited yet, so this avoids L1."""
    value = Int64(0)
    if size == 8:
        value = evaluate(Int64, "ld.relaxed.gpu.global.s64 $0, [$1];", "=l,l", address + Int64(index) * 8, pure=False)
    else:
        value = evaluate(Int64, "ld.relaxed.gpu.global.s32 $0, [$1];", "=l,l", address + Int64(index) * 4, pure=False)
    found = Int32(-1)
    if (value >= 0) & (value < Int64(count)):
        found = Int32(value)
    return found


@cute.jit
def _expert_of(routing: Routing, pair: Int32) -> Int32:
    """The local expert, or -1."""
    known = Int32(cutlass.select_(routing.mapped > 0, routing.mapped, routing.experts))
    expert = _load_index(routing.ids, routing.id_bytes, pair, known)
    if (routing.mapped > 0) & (expert >= 0):
        expert = _load_index(routing.expert_map, routing.map_bytes, expert, routing.experts)
    return cute.arch.make_warp_uniform(expert)


@cute.jit
def _let_next_start(matrix: Matrix, point: int) -> None:
    if matrix.trigger == point:
        cute.arch.griddepcontrol_launch_dependents()


def _for_expert(block: Block, expert: Int32) -> Block:
    """With no local expert there are no steps."""
    return replace(block, end=Int32(cutlass.select_(expert < 0, block.begin, block.end)))


def _terms_at(block: Block, thread: Int32) -> Int32:
    """In the half of the header that the barriers leave free."""
    return block.x - HEADER_BYTES // 2 + 4 * thread


def _fetch_terms(block: Block, matrix: Matrix, expert: Int32, row: Int32, apart: Int32 | int) -> None:
    """Starts to copy the scale and the bias of ``row``, and of the row so far ``apart``, one for each thread of a quad.

    In registers they would spill, and the products would wait for that.
    """
    thread, own = cute.arch.thread_idx()[0], Int64(cutlass.max(expert, 0))
    at, wants_bias = cutlass.min(row + (thread >> 1 & 1) * apart, matrix.n - 1), (thread & 1) == 1
    is_bias = wants_bias & (matrix.bias != 0)
    start = Int64(
        cutlass.select_(is_bias, matrix.bias + own * matrix.n * 4, matrix.scales + own * matrix.scale_stride * 4)
    )
    size = Int32(cutlass.select_((expert < 0) | (wants_bias & (matrix.bias == 0)), Int32(0), Int32(4)))
    ptx("cp.async.ca.shared.global [$0], [$1], 4, $2;", "r,l,r", _terms_at(block, thread), start + Int64(at) * 4, size)


def _terms(block: Block) -> list[tuple[Float32, Float32]]:
    """Each row's scale and bias, which are zero with no local expert."""
    ptx("cp.async.wait_all;", "~{memory}")
    cute.arch.sync_warp()
    four = shared_vector(Float32, _terms_at(block, cute.arch.thread_idx()[0] & -4), 4).load()
    return [(four[0], four[1]), (four[2], four[3])]


def _shifts_of(matrix: Matrix, expert: Int32) -> Int64:
    """They follow the row scales, whose number is a multiple of four. With no local expert, any will do."""
    return matrix.scales + (Int64(cutlass.max(expert, 0)) * matrix.scale_stride + matrix.n) * 4


def _token(matrix: Matrix, row: Int32) -> Tokens:
    return Tokens(matrix.x + Int64(row) * matrix.k * 2, 1, 0, Int32(RCEIL_CARRY))


class LowMExperts(Streamer):
    def __init__(self, weights: str, half: bool) -> None:
        super().__init__(weights, 8, half, gated=False, quantizes=True)
        self.resident = 5 if weights == "nvfp4" else 6  # down's blocks need room beside gate_up's

    @cute.jit
    def __call__(
        self,
        x: Int64,
        inner: Int64,
        out: Int64,
        ids: Int64,
        expert_map: Int64,
        weights: Int64,
        gate_up: Int64,
        gate_up_scales: Int64,
        gate_up_bias: Int64,
        gate_up_stride: Int32,
        down: Int64,
        down_scales: Int64,
        down_bias: Int64,
        down_stride: Int32,
        tokens: Int32,
        id_bytes: Int32,
        map_bytes: Int32,
        weight_kind: Int32,
        experts: Int32,
        mapped: Int32,
        top_k: Int32,
        weight_on_input: Int32,
        width: Int32,
        hidden: Int32,
        intermediate: Int32,
        gate_kind: Int32,
        limit: Float32,
        slope: Float32,
        beta: Float32,
        gate_size: Float32,
        up_size: Float32,
        gate_up_split: Int32,
        gate_up_stages: Int32,
        gate_up_prefetch: Int32,
        gate_up_trigger: Int32,
        gate_up_bytes: Int32,
        down_split: Int32,
        down_stages: Int32,
        down_prefetch: Int32,
        down_trigger: Int32,
        down_bytes: Int32,
        stream: Any,
    ) -> None:
        mma, gate = self.make_mma(), Gate(gate_kind, limit, slope, beta)
        routing = Routing(
            ids, expert_map, weights, id_bytes, map_bytes, weight_kind, experts, mapped, top_k, weight_on_input
        )
        sizes = width, hidden, gate_up_split, gate_up_stages, gate_up_prefetch, gate_up_trigger
        first = Matrix(x, gate_up, gate_up_scales, gate_up_bias, inner, gate_up_stride, *sizes)
        sizes = hidden, intermediate, down_split, down_stages, down_prefetch, down_trigger
        second = Matrix(inner, down, down_scales, down_bias, out, down_stride, *sizes)
        kernel = self.mx_cutedsl_gate_up(mma, routing, first, gate, (gate_size, up_size))
        self.start(kernel, tokens * top_k, gate_up_split, cute.ceil_div(width, TILE_N), gate_up_bytes, stream)
        kernel = self.mx_cutedsl_down(mma, routing, second)
        self.start(kernel, tokens, top_k * down_split, cute.ceil_div(hidden, TILE_N), down_bytes, stream)

    def produce_expert(self, block: Block, matrix: Matrix, expert: Int32) -> None:
        tile, size = cute.arch.block_idx()[1], self.count_tiles(block) * (self.tile_bytes + self.factor_bytes)
        self.produce(
            _for_expert(block, expert),
            matrix.weight + Int64(expert) * size,
            tile,
            tile + 1,
            Int32(1),
            matrix.prefetch,
            None,
        )
        self.meet_cluster(block)

    @cute.kernel
    def mx_cutedsl_gate_up(
        self, mma: cute.TiledMma, routing: Routing, matrix: Matrix, gate: Gate, sizes: tuple[Float32, Float32]
    ) -> None:
        pair, warp, lane = cute.arch.cluster_idx()[0], warp_index(), cute.arch.lane_idx()
        piece = cute.arch.block_idx_in_cluster()
        block = self.place(matrix.n, matrix.k, piece, matrix.split, matrix.split, matrix.stages, 1)
        self.make_barriers(block)
        cute.arch.griddepcontrol_wait()
        _let_next_start(matrix, 0)
        if warp == WARPS:
            self.produce_expert(block, matrix, _expert_of(routing, pair))
            _let_next_start(matrix, 1)
        else:
            source, batch, gain = _token(matrix, pair // routing.top_k), self.new_batch(), Float32(1)
            self.read_values(block, source, batch, warp)
            if routing.weight_on_input != 0:
                gain = load_float(routing.weights, routing.weight_kind, pair)
            expert, row = _expert_of(routing, pair), cute.arch.block_idx()[1] * TILE_N + warp * 16 + (lane >> 2)
            # Loads in flight share a scoreboard, so a later wait for the values would be one for the shifts too.
            # Adding a zero that the compiler cannot see through puts that wait first.
            shifts = _shifts_of(matrix, expert) + Int64(batch.values[0] & (routing.top_k >> 31))
            self.begin_shifts(block, source, shifts, batch)
            # The thread's two rows are a column's gate and its up, or with no gate two columns.
            column, apart = row, Int32(8)
            if gate.kind != gates.RELU2:
                column, apart = (row >> 4) * 8 + (lane >> 2), matrix.n >> 1
            _fetch_terms(block, matrix, expert, column, apart)
            self.quantize_tokens(block, source, shifts, batch, gain, True)
            total = cute.make_rmem_tensor(4, Float32)
            self.multiply_own(_for_expert(block, expert), mma, total, 0, Int32(0), Int32(0))
            _let_next_start(matrix, 2)
            terms = _terms(block)
            self.meet_cluster(block)
            if block.parts > 1:
                self.add_parts(block, total)
            if (warp % block.parts == block.part) & ((lane & 3) == 0) & (row < matrix.n):
                values = cute.make_rmem_tensor((1, 2), Float32)
                for half in cutlass.range_constexpr(2):
                    values[half] = (total[2 * half] * terms[half][0] + terms[half][1]).to(self.dtype).to(Float32)
                self.activate(matrix, gate, sizes, values, pair, column)

    @cute.jit
    def activate(self, matrix: Matrix, gate: Gate, sizes: Any, values: cute.Tensor, pair: Int32, column: Int32) -> None:
        if gate.kind == gates.RELU2:
            for half in cutlass.range_constexpr(2):
                self.store(matrix, pair, matrix.n, column + 8 * half, gates.relu2(values[half]))
        else:
            if gate.kind == gates.SITU:
                values[0] = gates.situ(values[0], values[1], sizes)
            else:
                gates.act_mul(gate, values[None, 0], values[None, 1])
            self.store(matrix, pair, matrix.n >> 1, column, values[0])

    def store(self, matrix: Matrix, row: Int32, width: Int32, column: Int32, value: Float32) -> None:
        global_vector(self.dtype, matrix.out + Int64(row) * width * 2)[column] = value.to(self.dtype)

    @cute.kernel
    def mx_cutedsl_down(self, mma: cute.TiledMma, routing: Routing, matrix: Matrix) -> None:
        token, warp, lane = cute.arch.cluster_idx()[0], warp_index(), cute.arch.lane_idx()
        part, parts = cute.arch.block_idx_in_cluster(), routing.top_k * matrix.split
        pair, piece = token * routing.top_k + part // matrix.split, part % matrix.split
        expert = _expert_of(routing, pair)
        block = self.place(matrix.n, matrix.k, piece, matrix.split, parts, matrix.stages, 1)
        self.make_barriers(block)
        _let_next_start(matrix, 0)
        if warp == WARPS:
            self.produce_expert(block, matrix, expert)
        else:
            row = cute.arch.block_idx()[1] * TILE_N + warp * 16 + (lane >> 2)
            own, source, batch = _for_expert(block, expert), _token(matrix, pair), self.new_batch()
            _fetch_terms(block, matrix, expert, row, 8)
            self.begin_shifts(own, source, _shifts_of(matrix, expert), batch)
            self.meet_cluster(block)
            cute.arch.griddepcontrol_wait()
            _let_next_start(matrix, 1)
            self.read_values(own, source, batch, warp)
            self.quantize_tokens(own, source, _shifts_of(matrix, expert), batch, None, False)
            gain = Float32(1)
            if (routing.weight_on_input == 0) & (expert >= 0):
                gain = load_float(routing.weights, routing.weight_kind, pair)
            total = cute.make_rmem_tensor(4, Float32)
            self.multiply_own(own, mma, total, 0, Int32(0), Int32(0))
            _let_next_start(matrix, 2)
            terms = _terms(block)
            for half in cutlass.range_constexpr(2):
                offset = Float32(cutlass.select_(piece == 0, terms[half][1], Float32(0)))
                total[2 * half] = (total[2 * half] * terms[half][0] + offset) * gain
            if parts > 1:
                self.add_parts(block, total)
            if (warp % parts == part) & ((lane & 3) == 0) & (row < matrix.n):
                for half in cutlass.range_constexpr(2):
                    self.store(matrix, token, matrix.n, row + 8 * half, total[2 * half])
