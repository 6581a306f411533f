"""The low-M GEMM for sm_90, in CuTeDSL. Run as a script, it compiles one variant to an object file.

At low M the time is that of reading the weight, so the kernel is built around keeping that stream full:

- The operands are swapped. The consumer warpgroup puts a 64-row weight tile on wgmma's M side and the tokens on N.
- Blocks are small, so that several share a multiprocessor: they hide each other's latency, and leave room for the
  next kernels to start.
- A producer warp fills the whole pipeline with weights before it waits for the preceding kernel, which is still
  quantizing the activation. Only then does it fetch the tokens.
- A narrow weight is split along K over a cluster, whose blocks add their sums in a fixed order through shared memory.

Every stage's product is promoted to float32, so the FP8 accumulator's truncation never builds up.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

E4M3 = cutlass.Float8E4M3FN
TILE_N, TILE_K, SEGMENT = 64, 128, 4096
DEPTH = 2
"""The K tiles in a pipeline stage."""
STAGE_K = DEPTH * TILE_K
WARPS = 4
"""The consumers. One more warp is the producer."""
HEADER_BYTES = 1024
"""The barriers' share of shared memory. It keeps what follows aligned for the 128-byte swizzle."""
EVICT_FIRST = 0x12F0000000000000


def ptx(code: str, constraints: str, *operands: Any) -> None:
    llvm.inline_asm(None, [operand.ir_value() for operand in operands], code, constraints, has_side_effects=True)


def copy_bulk(target: Int32, source: Int64, size: int, barrier: cute.Pointer) -> None:
    code = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$0], [$1], $2, [$3], $4;"
    ptx(code, "r,l,r,r,l", target, source, Int32(size), Int32(barrier.toint()), Int64(EVICT_FIRST))


def permute(low: Int32, high: Int32, selector: Int32) -> Int32:
    operands = [Int32(operand).ir_value() for operand in (low, high, selector)]
    return Int32(llvm.inline_asm(Int32.mlir_type, operands, "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r"))


def global_tensor(dtype: Any, address: Int64, layout: cute.Layout, align: int | None = None) -> cute.Tensor:
    return cute.make_tensor(cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=align), layout)


def shared_vector(dtype: Any, address: Int32, size: int) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, cute.AddressSpace.smem, assumed_align=4 * size)
    return cute.make_tensor(pointer, cute.make_layout(size))


def decode_fp4(tile: Int32, thread: Int32, fragment: cute.Tensor) -> None:
    """Expands a thread's share of a packed MXFP4 tile into wgmma's e4m3 register fragment.

    Each block gets a table of its eight magnitudes, already scaled, and a byte permute looks up four codes at a time.
    """
    registers = cute.recast_tensor(fragment, Int32)
    exponents = shared_vector(Int32, tile + 4096 + thread // 4 * 4, 1)[0]
    for half in range(2):
        words = shared_vector(Int32, tile + 2048 * half + 16 * thread, 4).load()
        row_exponents = (exponents >> 4 * half) & 0x0F0F0F0F
        for block in range(4):
            exponent = permute(row_exponents, 0, 0x4440 + block)
            small, large = exponent * 0x08080800 + 0x14100800, exponent * 0x08080808 + 0x24201C18
            word, signs = words[block], 0x80808080 - (1 << 32)
            codes = word & 0x77777777
            registers[4 * block + half] = permute(small, large, codes) | (word & signs)
            registers[4 * block + half + 2] = permute(small, large, codes >> 16) | (word * 16 & signs)


class LowMGemm:
    """One variant. The split, the pipeline depth and the grid are chosen at launch."""

    def __init__(self, fp4: bool, tokens: int, half: bool) -> None:
        self.fp4, self.tokens = fp4, tokens
        self.out_dtype = cutlass.Float16 if half else cutlass.BFloat16
        self.tile_bytes = 4224 if fp4 else 8192
        # Caps the registers, at the most blocks to a multiprocessor that need no spill.
        self.resident = ({8: 4, 16: 4, 32: 3, 64: 2} if fp4 else {8: 6, 16: 6, 32: 5, 64: 3})[tokens]
        self.slot_bytes = DEPTH * self.tile_bytes  # the weights in a stage

    def swizzled(self, rows: int, columns: int, slots: int) -> cute.ComposedLayout:
        atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, E4M3)
        return cute.tile_to_shape(atom, (rows, columns, slots), order=(0, 1, 2))

    def staged(self, address: Int32, rows: int, columns: int) -> cute.Tensor:
        """Swizzled e4m3 tiles, one after another, in shared memory. Their number bounds no access."""
        layout = self.swizzled(rows, columns, 128)
        pointer = cute.make_ptr(E4M3, address, cute.AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=E4M3), layout.outer)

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
        split: Int32,
        stages: Int32,
        row_blocks: Int32,
        prefetch: Int32,
        shared_bytes: Int32,
        stream: Any,
    ) -> None:
        activation = global_tensor(E4M3, x, cute.make_layout((m, k), stride=(cute.assume(Int64(k), 16), 1)), 16)
        x_atom, x_coordinates = cpasync.make_tiled_tma_atom(
            cpasync.CopyBulkTensorTileG2SOp(),
            activation,
            self.swizzled(self.tokens, STAGE_K, 1),
            (self.tokens, STAGE_K),
        )
        source = warpgroup.OperandSource.RMEM if self.fp4 else warpgroup.OperandSource.SMEM
        major = OperandMajorMode.K
        mma = cute.make_tiled_mma(
            warpgroup.MmaF8Op(E4M3, E4M3, Float32, (TILE_N, self.tokens, 32), source, major, major)
        )
        self.mx_cutedsl_gemm(
            mma,
            x_atom,
            x_coordinates,
            x_scales,
            weight,
            row_scales,
            bias,
            bias_kind,
            out,
            m,
            n,
            k,
            split,
            stages,
            prefetch,
        ).launch(
            grid=(cute.ceil_div(m, self.tokens) * split, row_blocks, 1),
            block=(32 * (WARPS + 1), 1, 1),
            cluster=(split, 1, 1),
            smem=shared_bytes,
            stream=stream,
            min_blocks_per_mp=self.resident,
            preferred_smem_carveout=100,
            use_pdl=True,
        )

    @cute.kernel
    def mx_cutedsl_gemm(
        self,
        mma: cute.TiledMma,
        x_atom: cute.CopyAtom,
        x_coordinates: cute.Tensor,
        x_scales: Int64,
        weight: Int64,
        row_scales: Int64,
        bias: Int64,
        bias_kind: Int32,
        out: Int64,
        m: Int32,
        n: Int32,
        k: Int32,
        split: Int32,
        stages: Int32,
        prefetch: Int32,
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        part, token_tile = cute.arch.block_idx_in_cluster(), cute.arch.cluster_idx()[0]
        steps = cute.ceil_div(k, STAGE_K)
        span = (steps * part // split, steps * (part + 1) // split)

        barriers = cute.arch.get_dyn_smem(Int64, alignment=1024)
        summed, full, empty = barriers, barriers + 1, barriers + 1 + stages
        x_shared = Int32(barriers.toint()) + HEADER_BYTES
        weight_shared = x_shared + stages * (self.tokens * STAGE_K)
        exchange = weight_shared + stages * self.slot_bytes
        x_tiles = self.staged(x_shared, self.tokens, STAGE_K)

        if thread < stages:
            cute.arch.mbarrier_init(full + thread, 1)
            cute.arch.mbarrier_init(empty + thread, WARPS)
        if thread == 0:
            cute.arch.mbarrier_init(summed, 1)
            owned_warps = (WARPS - part + split - 1) // split
            cute.arch.mbarrier_arrive_and_expect_tx(summed, owned_warps * split * (64 * self.tokens))
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if split > 1:
            cute.arch.cluster_arrive_relaxed()
        cute.arch.griddepcontrol_launch_dependents()

        if warp == WARPS:
            cpasync.prefetch_descriptor(x_atom)
            x_global = cute.local_tile(x_coordinates, (self.tokens, STAGE_K), (token_tile, None))
            x_to, x_from = cpasync.tma_partition(
                x_atom, 0, cute.make_layout(1), cute.group_modes(x_tiles, 0, 2), cute.group_modes(x_global, 0, 2)
            )
            self.produce(x_atom, x_from, x_to, weight, weight_shared, full, empty, n, k, span, stages, prefetch)
            if split > 1:
                cute.arch.cluster_wait()
        else:
            if split > 1:
                cute.arch.cluster_wait()  # from here on, the other blocks' barriers exist
            cute.arch.griddepcontrol_wait()
            segments = cute.ceil_div(k, SEGMENT)
            scales = global_tensor(Float32, x_scales, cute.make_layout((m, segments), stride=(Int64(segments), 1)))
            result = global_tensor(self.out_dtype, out, cute.make_layout((m, n), stride=(Int64(n), 1)))
            token = token_tile * self.tokens + thread % 4 * 2
            stage, phase = Int32(0), Int32(0)
            for block in range(cute.arch.block_idx()[1], cute.ceil_div(n, TILE_N), cute.arch.grid_dim()[1], unroll=1):
                row = block * TILE_N + warp * 16 + thread % 32 // 4
                rows = [cutlass.min(row + 8 * half, n - 1) for half in range(2)]
                factors = [global_tensor(Float32, row_scales, cute.make_layout(n))[each] for each in rows]
                offsets = [self.load_bias(bias, bias_kind, each) for each in rows]
                total = cute.make_rmem_tensor(self.tokens // 2, Float32)
                stage, phase = self.multiply(
                    mma, total, x_tiles, weight_shared, scales, token, full, empty, span, stages, stage, phase
                )
                if split > 1:
                    self.add_parts(total, exchange, summed, warp, part, split)
                if warp % split == part:
                    self.store(total, factors, offsets, result, token, row)

    def weight_address(self, weight: Int64, k: Int32, block: Int32, step: Int32) -> Int64:
        return weight + (Int64(block) * cute.ceil_div(k, TILE_K) + step * DEPTH) * self.tile_bytes

    @cute.jit
    def load_weights(
        self, weight: Int64, target: Int32, barrier: cute.Pointer, k: Int32, block: Int32, step: Int32
    ) -> None:
        source = self.weight_address(weight, k, block, step)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, self.slot_bytes + self.tokens * STAGE_K)
            if k - step * STAGE_K > TILE_K:
                copy_bulk(target, source, self.slot_bytes, barrier)
            else:  # A lone last tile fills both halves. The second meets zeros, but stale bytes there could be NaN.
                for tile in cutlass.range_constexpr(DEPTH):
                    copy_bulk(target + tile * self.tile_bytes, source, self.tile_bytes, barrier)

    @cute.jit
    def produce(
        self,
        x_atom: cute.CopyAtom,
        x_from: cute.Tensor,
        x_to: cute.Tensor,
        weight: Int64,
        weight_shared: Int32,
        full: cute.Pointer,
        empty: cute.Pointer,
        n: Int32,
        k: Int32,
        span: tuple[Int32, Int32],
        stages: Int32,
        prefetch: Int32,
    ) -> None:
        begin, end = span
        first_block = cute.arch.block_idx()[1]
        early = cutlass.min(stages, end - begin)
        for index in range(early, unroll=1):
            self.load_weights(
                weight, weight_shared + index * self.slot_bytes, full + index, k, first_block, begin + index
            )
        # What shared memory cannot hold yet goes to L2, so that memory stays busy for as long as the wait lasts.
        for step in range(begin + early, cutlass.min(begin + early + prefetch, end - 1), unroll=1):
            with cute.arch.elect_one():
                address = self.weight_address(weight, k, first_block, step)
                ptx("cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r", address, Int32(self.slot_bytes))
        cute.arch.griddepcontrol_wait()

        stage, phase = Int32(0), Int32(1)
        for block in range(first_block, cute.ceil_div(n, TILE_N), cute.arch.grid_dim()[1], unroll=1):
            for step in range(begin, end, unroll=1):
                if early <= 0:
                    cute.arch.mbarrier_wait(empty + stage, phase)
                    self.load_weights(weight, weight_shared + stage * self.slot_bytes, full + stage, k, block, step)
                cute.copy(x_atom, x_from[None, step], x_to[None, stage], tma_bar_ptr=full + stage)
                early -= 1
                stage, phase = self.advance(stage, phase, stages)

    @cute.jit
    def advance(self, stage: Int32, phase: Int32, stages: Int32) -> tuple[Int32, Int32]:
        stage += 1
        if stage == stages:
            stage, phase = Int32(0), phase ^ 1
        return stage, phase

    def multiply_stage(
        self, mma: cute.TiledMma, product: cute.Tensor, x_tiles: cute.Tensor, weights: Int32, stage: Int32
    ) -> None:
        whole = mma.get_slice(0)
        x_fragments = mma.make_fragment_B(whole.partition_B(x_tiles))
        atom = cute.make_mma_atom(mma.op)
        for tile in range(DEPTH):
            if self.fp4:
                fragments = mma.make_fragment_A(mma.partition_shape_A((TILE_N, TILE_K)))
                address = weights + stage * self.slot_bytes + tile * self.tile_bytes
                decode_fp4(address, cute.arch.thread_idx()[0], fragments)
            else:
                tiles = whole.partition_A(self.staged(weights, TILE_N, TILE_K))
                fragments = mma.make_fragment_A(tiles)[None, None, None, stage * DEPTH + tile]
            warpgroup.fence()
            for block in range(4):
                atom.set(warpgroup.Field.ACCUMULATE, tile + block > 0)
                x_fragment = x_fragments[None, None, 4 * tile + block, stage]
                cute.gemm(atom, product, fragments[None, None, block], x_fragment, product)
            warpgroup.commit_group()
        warpgroup.wait_group(0)

    @cute.jit
    def multiply(
        self,
        mma: cute.TiledMma,
        total: cute.Tensor,
        x_tiles: cute.Tensor,
        weight_shared: Int32,
        scales: cute.Tensor,
        token: Int32,
        full: cute.Pointer,
        empty: cute.Pointer,
        span: tuple[Int32, Int32],
        stages: Int32,
        stage: Int32,
        phase: Int32,
    ) -> tuple[Int32, Int32]:
        """Sums this block's part of K. Element ``4 * j + 2 * half + i`` is row ``8 * half``, token ``8 * j + i``."""
        begin, end = span
        per_segment = SEGMENT // STAGE_K
        product = cute.make_rmem_tensor(mma.partition_shape_C((TILE_N, self.tokens)), Float32)
        total.fill(0.0)
        for segment in range(begin // per_segment, cute.ceil_div(end, per_segment), unroll=1):
            factors = [
                scales[cutlass.min(token + index // 2 * 8 + index % 2, scales.shape[0] - 1), segment]
                for index in range(self.tokens // 4)
            ]
            first, last = cutlass.max(begin, segment * per_segment), cutlass.min(end, (segment + 1) * per_segment)
            for _ in range(first, last, unroll=1):
                cute.arch.mbarrier_wait(full + stage, phase)
                self.multiply_stage(mma, product, x_tiles, weight_shared, stage)
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive(empty + stage)
                for index in cutlass.range_constexpr(self.tokens // 2):
                    total[index] += product[index] * factors[index // 4 * 2 + index % 2]
                stage, phase = self.advance(stage, phase, stages)
        return stage, phase

    @cute.jit
    def add_parts(
        self, total: cute.Tensor, exchange: Int32, summed: cute.Pointer, warp: Int32, part: Int32, split: Int32
    ) -> None:
        """Sends each warp's sums to block ``warp % split`` of the cluster, which adds them in the order of K."""
        owner, warp_bytes = warp % split, 64 * self.tokens
        inbox = exchange + (warp - owner) * warp_bytes + cute.arch.lane_idx() * 16
        for quad in cutlass.range_constexpr(self.tokens // 8):
            ptx(
                "{ .reg .b32 data, barrier; mapa.shared::cluster.u32 data, $0, $2; "
                "mapa.shared::cluster.u32 barrier, $1, $2; "
                "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [data], {$3, $4, $5, $6}, [barrier]; }",
                "r,r,r,f,f,f,f",
                inbox + part * warp_bytes + quad * 512,
                Int32(summed.toint()),
                owner,
                *[total[4 * quad + index] for index in range(4)],
            )
        if owner == part:
            cute.arch.mbarrier_wait(summed, 0)
            total.fill(0.0)
            for sender in range(split, unroll=1):
                for quad in cutlass.range_constexpr(self.tokens // 8):
                    values = shared_vector(Float32, inbox + sender * warp_bytes + quad * 512, 4).load()
                    for index in cutlass.range_constexpr(4):
                        total[4 * quad + index] += values[index]

    @cute.jit
    def load_bias(self, bias: Int64, kind: Int32, row: Int32) -> Float32:
        value, layout = Float32(0), cute.make_layout(row + 1)
        if kind == 1:
            value = global_tensor(cutlass.BFloat16, bias, layout)[row].to(Float32)
        elif kind == 2:
            value = global_tensor(cutlass.Float16, bias, layout)[row].to(Float32)
        elif kind == 3:
            value = global_tensor(Float32, bias, layout)[row]
        return value

    @cute.jit
    def store(
        self,
        total: cute.Tensor,
        factors: Sequence[Float32],
        offsets: Sequence[Float32],
        result: cute.Tensor,
        token: Int32,
        row: Int32,
    ) -> None:
        for index in cutlass.range_constexpr(self.tokens // 2):
            half = index // 2 % 2
            at = (token + index // 4 * 8 + index % 2, row + 8 * half)
            if (at[0] < result.shape[0]) & (at[1] < result.shape[1]):
                result[at] = (total[index] * factors[half] + offsets[half]).to(self.out_dtype)


def main(variant: str, path: str) -> None:
    arguments = [Int64(0)] * 5 + [Int32(0), Int64(0)] + [Int32(1)] * 8
    options = "--gpu-arch sm_90a --enable-tvm-ffi"
    compiled = cute.compile(
        LowMGemm(**json.loads(variant)), *arguments, cute.runtime.make_fake_stream(), options=options
    )
    compiled.export_to_c(object_file_path=path, function_name="launch")


if __name__ == "__main__":
    main(*sys.argv[1:])
