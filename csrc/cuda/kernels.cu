#include "cuda/kernels.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

#include "cuda/update.cuh"
#include "cuda/norm.cuh"

namespace zeroimpl::cuda {
namespace {

constexpr std::size_t kMostBlocks = 0x7FFFFFFF;  // in a grid

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string(cudaGetErrorName(error)) + ": " +
                             cudaGetErrorString(error));
  }
}

std::size_t divide_up(std::size_t count, std::size_t size) {
  return count / size + (count % size != 0);
}

using Kernel = void (*)(Table);

// Collects the ranges that use one kernel into tables, each of which takes one launch.
class Launches {
 public:
  void add(const Range& range) {
    const std::size_t blocks = divide_up(range.length, kUpdateBlock);
    if (launches_.empty() || launches_.back().table.count == Table::capacity) {
      launches_.emplace_back();
    }
    Launch& last = launches_.back();
    if (blocks > kMostBlocks - last.blocks) throw std::invalid_argument("a range is too long");
    last.table.ranges[last.table.count] = range;
    last.table.first_block[last.table.count++] = last.blocks;
    last.blocks += blocks;
  }

  void run(Kernel kernel, void* stream) const {
    for (const Launch& each : launches_) {
      check(launch(kernel, each.blocks, kThreads, stream, each.table));
    }
  }

 private:
  struct Launch {
    Table table{};
    unsigned blocks = 0;
  };
  std::vector<Launch> launches_;
};

Kernel kernel_for(const Range& range) {
  return with_types(range, [](auto variant, auto grad, auto weight) -> Kernel {
    return &update_kernel<decltype(variant), decltype(grad), decltype(weight)>;
  });
}

}  // namespace

void check_device(int device) {
  check(cudaSetDevice(device));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, total_kernel));  // This loads the code for the card.
}

void update(const std::vector<Range>& ranges, int device, void* stream) {
  std::map<Kernel, Launches> by_kernel;
  for (const Range& range : ranges) {
    if (range.length) by_kernel[kernel_for(range)].add(range);
  }
  check(cudaSetDevice(device));
  for (const auto& [kernel, launches] : by_kernel) launches.run(kernel, stream);
}

void squared_norm(const void* data, DType dtype, std::size_t length, double* scratch, double* total,
                  int device, void* stream) {
  check(cudaSetDevice(device));
  with_element_type(dtype, [&](auto element) {
    using T = decltype(element);
    const unsigned blocks = std::min(divide_up(length, kNormRound<T>), kNormBlocks);
    const double* block_sums = scratch;
    const T* elements = static_cast<const T*>(data);
    if (blocks) {
      check(launch(squares_kernel<T>, blocks, kThreads, stream, elements, length, scratch));
    }
    check(launch(total_kernel, 1, kThreads, stream, block_sums, blocks, total));
  });
}

}  // namespace zeroimpl::cuda
