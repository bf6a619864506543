// The CUDA kernels as their callers see them, in plain C++.
//
// Each call makes `device` the thread's current one and leaves it so. It queues its work and
// returns, allocates no device memory, and throws std::runtime_error if CUDA refuses.
#pragma once

#include <cstddef>
#include <vector>

#include "update.h"
#include "dtype.h"

namespace zeroimpl::cuda {

// The norm uses at most this many blocks. Its last bits depend on the number.
constexpr std::size_t kNormBlocks = 4096;

// Throws unless the driver and the card can run the kernels.
void check_device(int device);

void update(const std::vector<Range>& ranges, int device, void* stream);

// `scratch` holds kNormBlocks doubles, and `total` receives the result. Both are on the device.
void squared_norm(const void* data, DType dtype, std::size_t length, double* scratch, double* total,
                  int device, void* stream);

}  // namespace zeroimpl::cuda
