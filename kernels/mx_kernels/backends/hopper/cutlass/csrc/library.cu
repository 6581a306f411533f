// The C interface of one variant of the GEMM. Both functions return null, or what went wrong.
#include <cutlass/device_kernel.h>

#include "format_fp8_block.cuh"
#include "format_mxfp4.cuh"
#include "format_mxfp8.cuh"
#include "format_nvfp4.cuh"
#include "gemm.cuh"
#include "output_rows.cuh"
#include "output_tiles.cuh"
#include "scheduler_dense.cuh"
#include "scheduler_experts.cuh"

namespace mx {

using Kernel = Gemm<MX_FORMAT, MX_SCHEDULER, MX_OUTPUT, MX_TOKENS, MX_BLOCKS>;

struct Launch {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config;

  Launch(unsigned cluster_size, unsigned clusters, cudaStream_t stream)
      : config{clusters * cluster_size, Kernel::MaxThreadsPerBlock, sizeof(Kernel::Storage), stream, attributes, 2} {
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[0].val.clusterDim = {cluster_size, 1, 1};
    attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
  }
};

static const char* message(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

}  // namespace mx

// Loads the kernel on the current device, and counts the clusters of each size from 1 to 8 that run at once there.
extern "C" __attribute__((visibility("default"))) const char* mx_load(int* capacities) {
  using namespace mx;
  const auto kernel = cutlass::device_kernel<Kernel>;
  cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Kernel::Storage));
  for (int size = 1; size <= 8 && status == cudaSuccess; ++size) {
    Launch launch(size, 1, nullptr);
    launch.config.numAttrs = 1;
    status = cudaOccupancyMaxActiveClusters(&capacities[size - 1], kernel, &launch.config);
  }
  return message(status);
}

extern "C" __attribute__((visibility("default"))) const char* mx_gemm(const mx::Arguments* args, cudaStream_t stream) {
  using namespace mx;
  Kernel::Params p;
  if (!Kernel::prepare(*args, p)) return "the driver refused a tensor map";
  const Launch launch(args->pair * args->split, args->clusters, stream);
  return message(cudaLaunchKernelEx(&launch.config, cutlass::device_kernel<Kernel>, p));
}
