"""What the low-M kernels share. Their time is that of reading the weight, so they keep that stream full:

- The operands are swapped. The consumer warpgroup puts a 64-row weight tile on wgmma's M side and the tokens on N.
- Blocks are small, so that several share a multiprocessor: they hide each other's latency, and leave room for the
  next kernels to start.
- A producer warp fills the whole pipeline with weights while the preceding kernel still runs.
- A narrow weight is split along K over a cluster, whose blocks add their sums in a fixed order through shared memory.

Every stage's product is promoted to float32, so the FP8 accumulator's truncation never builds up.

Quantized tokens pass through the pipeline beside the weights. Those that a block quantizes itself stay in shared
memory, and fill all eight rows of its token tiles: with a *group* of 1, 2, 4 or 8 tokens, the block's step s of token t
is row ``s * group + t``. A stage multiplies a whole tile, and keeps the columns of the product that are its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from .access import global_tensor, ptx, shared_vector
from .decoding import DECODERS
from .quantizer import quantize
from .sizes import DEPTH, FACTOR_BYTES, HEADER_BYTES, NO_SHIFT, SEGMENT, STAGE_K, TILE_BYTES, TILE_K, TILE_N, WARPS

E4M3 = cutlass.Float8E4M3FN
EVICT_FIRST = 0x12F0000000000000
_BATCH = 4
"""The rows that a warp reads before it quantizes the first."""
_NO_SHIFTS = NO_SHIFT * 0x01010101

Position = tuple[Int32, Int32]
"""A stage of the pipeline, and the phase of its barriers."""


@dataclass(frozen=True)
class Block:
    """A weight's size, a block's steps of K, its place among the ``parts`` of its cluster, and its shared memory."""

    n: Int32
    k: Int32
    begin: Int32
    end: Int32
    part: Int32
    parts: Int32
    stages: Int32
    summed: cute.Pointer
    full: cute.Pointer
    empty: cute.Pointer
    x: Int32
    weights: Int32
    factors: Int32
    units: Int32
    exchange: Int32


class Tokens(NamedTuple):
    """The ``m`` 16-bit tokens that a block quantizes, in groups of ``1 << group_bits``, by a scale rule's ``carry``."""

    x: Int64
    m: Any
    group_bits: Any
    carry: Int32


class Batch(NamedTuple):
    """A lane's eight columns of each row that its warp is about to quantize, and the weight's shifts for them.

    A load that follows the first copies of weights waits behind them, so a kernel reads its first batch early.
    """

    values: cute.Tensor
    shifts: cute.Tensor


def copy_bulk(target: Int32, source: Int64, size: int, barrier: cute.Pointer) -> None:
    code = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$0], [$1], $2, [$3], $4;"
    ptx(code, "r,l,r,r,l", target, source, Int32(size), Int32(barrier.toint()), Int64(EVICT_FIRST))


def warp_index() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


class Streamer:
    """One variant. With ``gated``, a block multiplies two row tiles in turn and has a total for each."""

    def __init__(self, weights: str, tokens: int, half: bool, gated: bool, quantizes: bool) -> None:
        self.tokens, self.gated, self.quantizes, self.decode = tokens, gated, quantizes, DECODERS.get(weights)
        self.dtype = cutlass.Float16 if half else cutlass.BFloat16
        self.operand = E4M3  # what the tensor cores multiply
        self.tile_bytes = TILE_BYTES[weights]
        self.slot_bytes = DEPTH * self.tile_bytes  # the weights in a stage
        self.factor_bytes = FACTOR_BYTES if weights == "fp8_block" else 0
        self.sums = (1 + gated) * tokens // 2  # of a thread
        # Caps the registers, at the most blocks to a multiprocessor that need no spill.
        residents = {8: 4 + quantizes, 16: 4, 32: 3, 64: 2} if self.decode else {8: 6, 16: 6, 32: 5, 64: 3}
        self.resident = residents[tokens]

    def make_mma(self) -> cute.TiledMma:
        source = warpgroup.OperandSource.RMEM if self.decode else warpgroup.OperandSource.SMEM
        major = OperandMajorMode.K
        return cute.make_tiled_mma(
            warpgroup.MmaF8Op(E4M3, E4M3, Float32, (TILE_N, self.tokens, 32), source, major, major)
        )

    def start(self, kernel: Any, clusters: Int32, parts: Int32, rows: Int32, shared_bytes: Int32, stream: Any) -> None:
        kernel.launch(
            grid=(clusters * parts, rows, 1),
            block=(32 * (WARPS + 1), 1, 1),
            cluster=(parts, 1, 1),
            smem=shared_bytes,
            stream=stream,
            min_blocks_per_mp=self.resident,
            preferred_smem_carveout=100,
            use_pdl=True,
        )

    def swizzled(self, rows: int, columns: int, slots: int, dtype: Any = E4M3) -> cute.ComposedLayout:
        """``columns`` counts bytes."""
        atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype)
        return cute.tile_to_shape(atom, (rows, columns * 8 // dtype.width, slots), order=(0, 1, 2))

    def staged(self, address: Int32, rows: int, columns: int, dtype: Any = E4M3) -> cute.Tensor:
        """Swizzled tiles, one after another, in shared memory. Their number bounds no access."""
        layout = self.swizzled(rows, columns, 128, dtype)
        pointer = cute.make_ptr(dtype, address, cute.AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=dtype), layout.outer)

    def place(
        self, n: Int32, k: Int32, piece: Int32, split: Int32, parts: Int32, stages: Int32, group: Int32 | int
    ) -> Block:
        """A block that takes one ``piece`` of ``split`` along K. ``tiles.shared_bytes`` adds up the same sizes."""
        steps = cute.ceil_div(k, STAGE_K)
        slots = (cute.ceil_div(steps, split) * group + 7) >> 3 if self.quantizes else stages
        barriers = cute.arch.get_dyn_smem(Int64, alignment=1024)
        x = Int32(barriers.toint()) + HEADER_BYTES
        weights = x + slots * (self.tokens * STAGE_K)
        factors = weights + stages * self.slot_bytes
        units = factors + stages * (DEPTH * self.factor_bytes)
        exchange = units + slots * 32 if self.quantizes else units
        span, part = (steps * piece // split, steps * (piece + 1) // split), cute.arch.block_idx_in_cluster()
        pointers = barriers, barriers + 1, barriers + 1 + stages
        return Block(n, k, *span, part, parts, stages, *pointers, x, weights, factors, units, exchange)

    @cute.jit
    def make_barriers(self, block: Block) -> None:
        """Every thread must later ``meet_cluster``."""
        thread = cute.arch.thread_idx()[0]
        if thread < block.stages:
            cute.arch.mbarrier_init(block.full + thread, 1)
            cute.arch.mbarrier_init(block.empty + thread, WARPS)
        if thread == 0:
            cute.arch.mbarrier_init(block.summed, 1)
            owned_warps = (WARPS - block.part + block.parts - 1) // block.parts
            cute.arch.mbarrier_arrive_and_expect_tx(block.summed, owned_warps * block.parts * (128 * self.sums))
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if block.parts > 1:
            cute.arch.cluster_arrive_relaxed()

    @cute.jit
    def meet_cluster(self, block: Block) -> None:
        """From here on, the other blocks' barriers exist."""
        if block.parts > 1:
            cute.arch.cluster_wait()

    @cute.jit
    def advance(self, block: Block, stage: Int32, phase: Int32) -> Position:
        stage += 1
        if stage == block.stages:
            stage, phase = Int32(0), phase ^ 1
        return stage, phase

    def count_tiles(self, block: Block) -> Int64:
        return Int64(cute.ceil_div(block.n, TILE_N)) * cute.ceil_div(block.k, TILE_K)

    def pieces(
        self, block: Block, weight: Int64, stage: Any, tile: Int32, step: Int32
    ) -> list[tuple[Int32, Int64, int]]:
        """What a stage copies: for its weights and for any factors, the target, the source and the bytes a tile."""
        index = Int64(tile) * cute.ceil_div(block.k, TILE_K) + step * DEPTH
        found = [(block.weights + stage * self.slot_bytes, weight + index * self.tile_bytes, self.tile_bytes)]
        if size := self.factor_bytes:
            source = weight + self.count_tiles(block) * self.tile_bytes + index * size
            found.append((block.factors + stage * (DEPTH * size), source, size))
        return found

    def copy_pieces(self, pieces: list[tuple[Int32, Int64, int]], barrier: cute.Pointer, lone: bool) -> None:
        """A ``lone`` last tile fills both halves. The second meets zeros, but stale bytes there could be NaN."""
        for target, source, size in pieces:
            for half in range(DEPTH if lone else 1):
                copy_bulk(target + half * size, source, size if lone else DEPTH * size, barrier)

    def prefetch_weights(self, block: Block, weight: Any, tile: Int32, step: Int32) -> None:
        pieces = self.pieces(block, weight, 0, tile, step)
        with cute.arch.elect_one():
            for _, source, size in pieces:
                ptx("cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r", source, Int32(DEPTH * size))

    @cute.jit
    def load_weights(self, block: Block, weight: Any, stage: Int32, tile: Int32, step: Int32) -> None:
        pieces = self.pieces(block, weight, stage, tile, step)
        barrier, x_bytes = block.full + stage, 0 if cutlass.const_expr(self.quantizes) else self.tokens * STAGE_K
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, self.slot_bytes + DEPTH * self.factor_bytes + x_bytes)
            if block.k - step * STAGE_K > TILE_K:
                self.copy_pieces(pieces, barrier, False)
            else:
                self.copy_pieces(pieces, barrier, True)

    @cute.jit
    def locate(self, block: Block, tile: Int32, tiles: Int32, step: Int32) -> tuple[Int32, Int32]:
        """A gated block's steps run on past its end, into the row tile of up, which is ``tiles`` after the gate's."""
        if cutlass.const_expr(self.gated):  # noqa: SIM102
            if step >= block.end:
                tile, step = tile + tiles, step - (block.end - block.begin)
        return tile, step

    @cute.jit
    def produce(
        self, block: Block, weight: Any, first: Int32, tiles: Int32, stride: Int32, prefetch: Int32, x_copy: Any
    ) -> None:
        """Streams the row tiles of ``range(first, tiles, stride)``, and with ``x_copy`` the tokens too."""
        begin = block.begin
        end = begin + (block.end - begin) * (1 + self.gated)
        early = cutlass.min(block.stages, end - begin)
        for index in range(early, unroll=1):
            self.load_weights(block, weight, index, *self.locate(block, first, tiles, begin + index))
        # What shared memory cannot hold yet goes to L2, so that memory stays busy until the tokens come.
        for index in range(begin + early, cutlass.min(begin + early + prefetch, end - 1), unroll=1):
            self.prefetch_weights(block, weight, *self.locate(block, first, tiles, index))
        if cutlass.const_expr(not self.quantizes):
            cute.arch.griddepcontrol_wait()

        stage, phase = Int32(0), Int32(1)
        for tile in range(first, tiles, stride, unroll=1):
            for index in range(begin, end, unroll=1):
                at = self.locate(block, tile, tiles, index)
                if early <= 0:
                    cute.arch.mbarrier_wait(block.empty + stage, phase)
                    self.load_weights(block, weight, stage, *at)
                if cutlass.const_expr(not self.quantizes):
                    cute.copy(x_copy[0], x_copy[1][None, at[1]], x_copy[2][None, stage], tma_bar_ptr=block.full + stage)
                early -= 1
                stage, phase = self.advance(block, stage, phase)

    def new_batch(self) -> Batch:
        return Batch(cute.make_rmem_tensor((4, _BATCH), Int32), cute.make_rmem_tensor((2, _BATCH), Int32))

    @cute.jit
    def read(self, block: Block, tokens: Tokens, source: Int64, stride: Any, held: cute.Tensor, first: Int32) -> None:
        """Starts to read a batch's values or shifts, where ``stride`` counts the columns from token to token."""
        bits, words = tokens.group_bits, cutlass.const_expr(held.shape[0])
        for turn in cutlass.range_constexpr(_BATCH):
            row = first + turn * WARPS
            token, column = row & ((1 << bits) - 1), (block.begin + (row >> bits)) * STAGE_K + 8 * cute.arch.lane_idx()
            if (row < (block.end - block.begin) << bits) & (token < tokens.m) & (column < block.k):
                address = source + Int64(token * stride + column) * (words // 2)
                cute.autovec_copy(global_tensor(Int32, address, cute.make_layout(words), 4 * words), held[None, turn])

    def read_values(self, block: Block, tokens: Tokens, batch: Batch, first: Int32) -> None:
        batch.values.fill(0)
        self.read(block, tokens, tokens.x, block.k, batch.values, first)

    def read_shifts(self, block: Block, tokens: Tokens, shifts: Int64, batch: Batch, first: Int32) -> None:
        batch.shifts.fill(_NO_SHIFTS)
        self.read(block, tokens, shifts, 0, batch.shifts, first)

    @cute.jit
    def begin_shifts(self, block: Block, tokens: Tokens, shifts: Int64, batch: Batch) -> None:
        """Reads the first batch's, and fetches the others' into L2. A consumer may do this before it waits."""
        self.read_shifts(block, tokens, shifts, batch, warp_index())
        column = (block.begin + (WARPS * _BATCH >> tokens.group_bits)) * STAGE_K + 128 * cute.arch.thread_idx()[0]
        if column < cutlass.min(block.end * STAGE_K, block.k):
            ptx("prefetch.global.L2 [$0];", "l", shifts + Int64(column))

    @cute.jit
    def quantize_tokens(
        self, block: Block, tokens: Tokens, shifts: Int64, batch: Batch, gain: Any, late: cutlass.Constexpr
    ) -> None:
        """The consumers quantize the block's part of the tokens, times ``gain``. They have read the first batch.

        If its shifts come ``late``, the warps do not wait for them, and quantize again if there were any.
        """
        if cutlass.const_expr(late):  # Inside the loop, ptxas would wait for the shifts along with the values.
            self.quantize_batch(block, tokens, batch.values, None, warp_index(), gain)
        for first in range(warp_index(), (block.end - block.begin) << tokens.group_bits, WARPS * _BATCH, unroll=1):
            if first >= WARPS:
                self.read_values(block, tokens, batch, first)
                self.read_shifts(block, tokens, shifts, batch, first)
            differences = Int32(0)
            for index in cutlass.range_constexpr(2 * _BATCH):
                differences |= batch.shifts[index] ^ _NO_SHIFTS
            if cute.arch.vote_any_sync(differences != 0):
                self.quantize_batch(block, tokens, batch.values, batch.shifts, first, gain)
            elif first >= WARPS * late:
                self.quantize_batch(block, tokens, batch.values, None, first, gain)
        ptx("fence.proxy.async.shared::cta;", "~{memory}")
        cute.arch.barrier(barrier_id=1, number_of_threads=32 * WARPS)

    @cute.jit
    def quantize_batch(
        self, block: Block, tokens: Tokens, values: cute.Tensor, shifts: Any, first: Int32, gain: Any
    ) -> None:
        for turn in cutlass.range_constexpr(_BATCH):
            if first + turn * WARPS < (block.end - block.begin) << tokens.group_bits:
                own = None if cutlass.const_expr(shifts is None) else shifts[None, turn]
                self.quantize_row(block, values[None, turn], own, first + turn * WARPS, tokens.carry, gain)

    def quantize_row(
        self, block: Block, held: cute.Tensor, shifts: Any, row: Int32, carry: Int32, gain: Float32 | None
    ) -> None:
        values, lane = cute.recast_tensor(held, self.dtype).load().to(Float32), cute.arch.lane_idx()
        if gain is not None:
            values = (values * gain).to(self.dtype).to(Float32)
        words, unit = quantize([values[index] for index in range(8)], carry, shifts)
        line = block.x + (row >> 3) * 2048 + (lane >> 4) * 1024 + (row & 7) * 128
        ptx("st.shared.v2.b32 [$0], {$1, $2};", "r,r,r,~{memory}", line + ((lane & 15) * 8 ^ (row & 7) * 16), *words)
        shared_vector(Float32, block.units + 4 * row, 1)[0] = unit

    def multiply_stage(self, block: Block, mma: cute.TiledMma, product: cute.Tensor, stage: Int32, slot: Int32) -> None:
        """``slot`` is that of the tokens. Tiles that have factors are summed apart, and joined in float32."""
        apart = self.factor_bytes > 0
        sums = [product, cute.make_rmem_tensor(product.shape, Float32) if apart else product]
        whole = mma.get_slice(0)
        x_fragments = mma.make_fragment_B(whole.partition_B(self.staged(block.x, self.tokens, STAGE_K, self.operand)))
        atom = cute.make_mma_atom(mma.op)
        for tile in range(DEPTH):
            if self.decode:
                fragments = mma.make_fragment_A(mma.partition_shape_A((TILE_N, TILE_K)))
                address = block.weights + stage * self.slot_bytes + tile * self.tile_bytes
                self.decode(address, cute.arch.thread_idx()[0], fragments)
            else:
                tiles = whole.partition_A(self.staged(block.weights, TILE_N, TILE_K, self.operand))
                fragments = mma.make_fragment_A(tiles)[None, None, None, stage * DEPTH + tile]
            warpgroup.fence()
            for part in range(4):
                atom.set(warpgroup.Field.ACCUMULATE, part > 0 or (tile > 0 and not apart))
                x_fragment = x_fragments[None, None, 4 * tile + part, slot]
                cute.gemm(atom, sums[tile], fragments[None, None, part], x_fragment, sums[tile])
            warpgroup.commit_group()
        if apart:
            own = block.factors + stage * (DEPTH * self.factor_bytes) + 8 * warp_index()
            factors = [shared_vector(Float32, own + tile * self.factor_bytes, 2).load() for tile in range(DEPTH)]
        warpgroup.wait_group(0)
        for index in range(self.tokens // 2 if apart else 0):
            half = index // 2 % 2
            product[index] = sums[0][index] * factors[0][half] + sums[1][index] * factors[1][half]

    @cute.jit
    def take_stage(
        self, block: Block, mma: cute.TiledMma, product: cute.Tensor, slot: Int32, stage: Int32, phase: Int32
    ) -> None:
        cute.arch.mbarrier_wait(block.full + stage, phase)
        self.multiply_stage(block, mma, product, stage, slot)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(block.empty + stage)

    def token_scale(self, scales: cute.Tensor, token: Int32, segment: Int32) -> Float32:
        return scales[cutlass.min(token, scales.shape[0] - 1), segment]

    @cute.jit
    def multiply(
        self,
        block: Block,
        mma: cute.TiledMma,
        total: cute.Tensor,
        scales: cute.Tensor,
        token: Int32,
        stage: Int32,
        phase: Int32,
    ) -> Position:
        """Sums this block's part of K. Element ``4 * j + 2 * half + i`` is row ``8 * half``, token ``8 * j + i``."""
        begin, end, per_segment = block.begin, block.end, SEGMENT // STAGE_K
        product = cute.make_rmem_tensor(mma.partition_shape_C((TILE_N, self.tokens)), Float32)
        total.fill(0.0)
        for segment in range(begin // per_segment, cute.ceil_div(end, per_segment), unroll=1):
            factors = [
                self.token_scale(scales, token + index // 2 * 8 + index % 2, segment)
                for index in range(self.tokens // 4)
            ]
            first, last = cutlass.max(begin, segment * per_segment), cutlass.min(end, (segment + 1) * per_segment)
            for _ in range(first, last, unroll=1):
                self.take_stage(block, mma, product, stage, stage, phase)
                for index in cutlass.range_constexpr(self.tokens // 2):
                    total[index] += product[index] * factors[index // 4 * 2 + index % 2]
                stage, phase = self.advance(block, stage, phase)
        return stage, phase

    @cute.jit
    def multiply_own(
        self, block: Block, mma: cute.TiledMma, total: cute.Tensor, bits: Any, stage: Int32, phase: Int32
    ) -> Position:
        """``multiply`` after ``quantize_tokens``. Only the sums of the group's tokens mean anything."""
        group, column = Int32(1) << bits, (cute.arch.lane_idx() & 3) * 2
        product = cute.make_rmem_tensor(mma.partition_shape_C((TILE_N, self.tokens)), Float32)
        total.fill(0.0)
        for row in range(0, (block.end - block.begin) << bits, group, unroll=1):
            units = shared_vector(Float32, block.units + 4 * ((row & -8) + column), 2).load()
            self.take_stage(block, mma, product, row >> 3, stage, phase)
            for index in cutlass.range_constexpr(4):
                own = ((column + index % 2) ^ (row & 7)) < group
                total[index] = cutlass.select_(own, total[index] + product[index] * units[index % 2], total[index])
            stage, phase = self.advance(block, stage, phase)
        if group == 1:
            total[0], total[2] = total[0] + total[1], total[2] + total[3]
        for distance in cutlass.range_constexpr(1, 3):
            if group <= 2 * distance:
                for index in cutlass.range_constexpr(4):
                    total[index] += cute.arch.shuffle_sync_bfly(total[index], distance)
        return stage, phase

    @cute.jit
    def add_parts(self, block: Block, total: cute.Tensor) -> None:
        """Sends each warp's sums to block ``warp % parts`` of the cluster, which adds them in the blocks' order."""
        warp, warp_bytes = warp_index(), 128 * self.sums
        owner = warp % block.parts
        inbox = block.exchange + (warp - owner) * warp_bytes + cute.arch.lane_idx() * 16
        for quad in cutlass.range_constexpr(self.sums // 4):
            ptx(
                "{ .reg .b32 data, barrier; mapa.shared::cluster.u32 data, $0, $2; "
                "mapa.shared::cluster.u32 barrier, $1, $2; "
                "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [data], {$3, $4, $5, $6}, [barrier]; }",
                "r,r,r,f,f,f,f",
                inbox + block.part * warp_bytes + quad * 512,
                Int32(block.summed.toint()),
                owner,
                *[total[4 * quad + index] for index in range(4)],
            )
        if owner == block.part:
            cute.arch.mbarrier_wait(block.summed, 0)
            total.fill(0.0)
            for sender in range(block.parts, unroll=1):
                for quad in cutlass.range_constexpr(self.sums // 4):
                    values = shared_vector(Float32, inbox + sender * warp_bytes + quad * 512, 4).load()
                    for index in cutlass.range_constexpr(4):
                        total[4 * quad + index] += values[index]
