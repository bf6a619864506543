// All that the kernels need of CUDA. The tests put plain C++ in this file's place, and run the rest
// of this directory over an emulated grid.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "dtype.h"

namespace zeroimpl::cuda {

// The arguments must have exactly the kernel's types.
template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, void* stream,
                   Arguments... arguments) {
  void* pointers[] = {&arguments...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, pointers, 0,
                          static_cast<cudaStream_t>(stream));
}

// Every thread of the block calls `step` with its number, and then waits for the others. All that
// a kernel does per thread is inside such steps, so a loop over the threads can emulate it.
template <class Step>
__device__ void each_thread(Step step) {
  step(threadIdx.x);
  __syncthreads();
}

inline __device__ float widen(float value) { return value; }
inline __device__ float widen(BFloat16 value) {
  return __uint_as_float(unsigned{value.bits} << 16);
}
inline __device__ float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }

// Rounds to nearest, ties to even.
inline __device__ void narrow(float value, float& to) { to = value; }
inline __device__ void narrow(float value, BFloat16& to) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
}
inline __device__ void narrow(float value, Float16& to) {
  to.bits = __half_as_ushort(__float2half_rn(value));
}

}  // namespace zeroimpl::cuda
