// What the host needs to launch the dense and the grouped GEMM.
#pragma once

#include <cutlass/cuda_host_adapter.hpp>

#include "sm90_storage.cuh"

namespace mx {

// A tensor map over rows of 1- or 2-byte elements, whose boxes are 128 bytes wide and swizzled.
inline bool describe(cute::TmaDescriptor& map, const void* data, unsigned element_bytes, uint64_t columns,
                     uint64_t rows, uint64_t stride, unsigned box_rows) {
  const cuuint64_t shape[] = {columns, rows}, strides[] = {stride * element_bytes};
  const cuuint32_t box[] = {128 / element_bytes, box_rows}, steps[] = {1, 1};
  const auto type = element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
             &map, type, 2, const_cast<void*>(data), shape, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <class Kernel>
struct Launch {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config;

  Launch(unsigned cluster_size, unsigned clusters, cudaStream_t stream)
      : config{clusters * cluster_size,
               Kernel::MaxThreadsPerBlock,
               sizeof(typename Kernel::Storage),
               stream,
               attributes,
               2} {
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[0].val.clusterDim = {cluster_size, 1, 1};
    attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
  }
};

inline const char* message(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

}  // namespace mx
