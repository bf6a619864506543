// Takes the place of csrc/cuda/platform.cuh: a grid that runs on the CPU, a block at a time.
#pragma once

#include <cstdint>

#include "cpu/scalar.cpp"  // for its conversions

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

inline struct {
  unsigned x;
} blockIdx, blockDim, gridDim;

namespace emulator {

inline int device;
inline void* stream;  // of the last launch
inline std::uint64_t launches;
inline bool (*runs_block)() = [] { return true; };

}  // namespace emulator

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
struct cudaFuncAttributes {};

inline const char* cudaGetErrorName(cudaError_t) { return "cudaErrorInvalidConfiguration"; }
inline const char* cudaGetErrorString(cudaError_t) { return "the grid is empty or too large"; }

inline cudaError_t cudaSetDevice(int device) {
  emulator::device = device;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

namespace zeroimpl::cuda {

// Blocks run last to first, since a GPU promises no order.
template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, void* stream,
                   Arguments... arguments) {
  if (blocks == 0 || blocks > 0x7FFFFFFF || threads > 1024) return cudaErrorInvalidConfiguration;
  emulator::stream = stream;
  ++emulator::launches;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    if (emulator::runs_block()) kernel(arguments...);
  }
  return cudaSuccess;
}

template <class Step>
void each_thread(Step step) {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) step(thread);
}

template <class T>
float widen(T value) {
  return Scalar::load(&value).raw;
}

template <class T>
void narrow(float value, T& to) {
  Scalar(value).store(&to);
}

inline void narrow(float value, BFloat16& to) {
  to.bits = value != value ? 0x7FFF : round_off(to_bits(value), 16);
}

}  // namespace zeroimpl::cuda
