// The Adam kernel. One launch updates a table of ranges, and each block one stretch of one range:
//
//   ranges   | 0                     | 1 | 2             |
//   blocks   | 0       | 1       | 2 | 3 | 4       | 5   |      first_block = {0, 3, 4}
//
//   a block  | head | pack | pack | ... | pack | tail |
//
// A pack is four elements: 128 bits of an fp32 array and 64 of a 16-bit one. With eight, each fp32
// instruction of a warp would use only half of every memory sector that it touches.
#pragma once

#include <cstddef>

#include "adam.h"
#include "cuda/pack.cuh"

namespace zeroimpl::cuda {

constexpr unsigned kAdamPack = kWidestPack / sizeof(float);
constexpr unsigned kAdamBlock = 4 * kThreads * kAdamPack;  // in elements

// The table is the kernel's argument, so it needs no memory or copy of its own.
struct AdamTable {
  static constexpr unsigned capacity = 37;
  AdamRange ranges[capacity];
  unsigned first_block[capacity];
  unsigned count;
};
static_assert(sizeof(AdamTable) <= 4096, "older drivers take 4 KiB of arguments");

inline __device__ unsigned range_of(const AdamTable& table, unsigned block) {
  unsigned low = 0, high = table.count;
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    (table.first_block[middle] <= block ? low : high) = middle;
  }
  return low;
}

// A weight has been edited if it is no longer its master, rounded.
template <class Weight>
__device__ bool is_edited(Weight weight, float master) {
  Weight rounded;
  narrow(master, rounded);
  return widen(rounded) != widen(weight);
}

// Updates the elements [index, index + N). All the loads come first, so that they overlap.
template <unsigned N, class Grad, class Weight>
__device__ void update(const AdamRange& range, std::size_t index) {
  const auto grad = load<N>(static_cast<const Grad*>(range.grad) + index);
  auto master = load<N>(range.master + index);
  auto exp_avg = load<N>(range.exp_avg + index);
  auto exp_avg_sq = load<N>(range.exp_avg_sq + index);
  Pack<Weight, N> weight{};
  if (range.keep_edits) weight = load<N>(static_cast<const Weight*>(range.weight) + index);

  for (unsigned i = 0; i < N; ++i) {
    const bool edited = is_edited(weight.at[i], master.at[i]);
    if (range.keep_edits && edited) master.at[i] = widen(weight.at[i]);
    adam_update(range.coefficients, widen(grad.at[i]), master.at[i], exp_avg.at[i],
                exp_avg_sq.at[i]);
    narrow(master.at[i], weight.at[i]);
  }

  store(range.master + index, master);
  store(range.exp_avg + index, exp_avg);
  store(range.exp_avg_sq + index, exp_avg_sq);
  if (range.weight) store(static_cast<Weight*>(range.weight) + index, weight);
}

// Whether the packs of all the arrays start at the same elements.
template <class Grad, class Weight>
__device__ bool in_phase(const AdamRange& range) {
  const auto agrees = [&](const auto* array) {
    return phase<kAdamPack>(array) == phase<kAdamPack>(range.master);
  };
  return agrees(range.exp_avg) && agrees(range.exp_avg_sq) &&
         agrees(static_cast<const Grad*>(range.grad)) &&
         (!range.weight || agrees(static_cast<const Weight*>(range.weight)));
}

template <class Grad, class Weight>
__global__ void __launch_bounds__(kThreads) adam_kernel(const AdamTable table) {
  const unsigned number = range_of(table, blockIdx.x);
  const AdamRange range = table.ranges[number];
  const std::size_t begin = std::size_t{blockIdx.x - table.first_block[number]} * kAdamBlock;
  const unsigned count = range.length - begin < kAdamBlock ? range.length - begin : kAdamBlock;

  const unsigned head = (kAdamPack - phase<kAdamPack>(range.master + begin)) % kAdamPack;
  const bool packs = in_phase<Grad, Weight>(range) && count > head;
  const unsigned body = packs ? (count - head) / kAdamPack * kAdamPack : 0;

  each_thread([&](unsigned thread) {
    for (unsigned i = thread * kAdamPack; i < body; i += kThreads * kAdamPack) {
      update<kAdamPack, Grad, Weight>(range, begin + head + i);
    }
    for (unsigned i = thread; i < count - body; i += kThreads) {
      update<1, Grad, Weight>(range, begin + (i < head ? i : body + i));
    }
  });
}

}  // namespace zeroimpl::cuda
