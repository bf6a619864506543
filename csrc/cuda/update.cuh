// The update kernel. One launch updates a table of ranges, and each block one stretch of one range:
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
#include <cstdint>
#include <type_traits>

#include "update.h"
#include "cuda/pack.cuh"
#include "rounding.h"

namespace zeroimpl::cuda {

constexpr unsigned kUpdatePack = kWidestPack / sizeof(float);
constexpr unsigned kUpdateBlock = 4 * kThreads * kUpdatePack;  // in elements

// The table is the kernel's argument, so it needs no memory or copy of its own.
struct Table {
  static constexpr unsigned capacity = 37;
  Range ranges[capacity];
  unsigned first_block[capacity];
  unsigned count;
};
static_assert(sizeof(Table) <= 4096, "older drivers take 4 KiB of arguments");

inline __device__ unsigned range_of(const Table& table, unsigned block) {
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

template <unsigned N, class T>
__device__ Pack<float, N> widened(Pack<T, N> pack) {
  Pack<float, N> values;
  for (unsigned i = 0; i < N; ++i) values.at[i] = widen(pack.at[i]);
  return values;
}

// Stores values as they are in fp32, and otherwise as in Note [Stochastic rounding].
template <unsigned N, class T>
__device__ void store_rounded(T* to, Pack<float, N> values, Rounded array, std::uint32_t counter) {
  Pack<T, N> pack;
  NoiseLine line = noise_line(array, counter);
  for (unsigned i = 0; i < N; ++i, line.start += line.slope) {
    if (i && (counter + i) % kNoiseRun == 0) line = noise_line(array, counter + i);
    const std::uint32_t noise = line.start & 0xFFFFu;
    if constexpr (std::is_same_v<T, BFloat16>) {
      const float rounded = round_with(noise, with_plain_nans(values.at[i]), T{});
      pack.at[i].bits = bits_of<std::uint32_t>(rounded) >> 16;
    } else {
      narrow(round_with(noise, values.at[i], T{}), pack.at[i]);
    }
  }
  store(to, pack);
}

// Updates the elements [index, index + N). All the loads come first, so that they overlap.
template <unsigned N, class Variant, class Grad, class Weight>
__device__ void update_pack(const Range& range, std::size_t index) {
  using State = typename Variant::State;
  const Rule rule = Variant::only_adam ? Rule::adam : range.rule;
  const bool has_master = sizeof(Weight) == sizeof(float) || range.master;
  const auto state = [&](void* array) { return static_cast<State*>(array) + index; };
  const auto grad = load<N>(static_cast<const Grad*>(range.grad) + index);
  Pack<float, N> master{}, first{}, second{};
  if (has_master) master = load<N>(range.master + index);
  if (has_exp_avg(rule)) first = widened(load<N>(state(range.exp_avg)));
  if (has_exp_avg_sq(rule)) second = widened(load<N>(state(range.exp_avg_sq)));
  if (range.keep_edits || !has_master) {
    const auto weight = load<N>(static_cast<const Weight*>(range.weight) + index);
    for (unsigned i = 0; i < N; ++i) {
      if (!has_master || is_edited(weight.at[i], master.at[i])) master.at[i] = widen(weight.at[i]);
    }
  }

  for (unsigned i = 0; i < N; ++i) {
    apply(rule, range.coefficients, widen(grad.at[i]), master.at[i], first.at[i], second.at[i]);
  }

  const std::uint32_t counter = range.counter + index;
  if (has_exp_avg(rule)) store_rounded(state(range.exp_avg), first, Rounded::exp_avg, counter);
  if (has_exp_avg_sq(rule)) {
    store_rounded(state(range.exp_avg_sq), second, Rounded::exp_avg_sq, counter);
  }
  if (!has_master) {
    store_rounded(static_cast<Weight*>(range.weight) + index, master, Rounded::master, counter);
    return;
  }
  store(range.master + index, master);
  Pack<Weight, N> weight;
  for (unsigned i = 0; i < N; ++i) narrow(master.at[i], weight.at[i]);
  if (range.weight) store(static_cast<Weight*>(range.weight) + index, weight);
}

// Whether all the arrays are aligned alike, so that their packs start at the same elements.
template <class State, class Grad, class Weight>
__device__ bool in_phase(const Range& range) {
  const auto agrees = [&](const auto* array) {
    return !array ||
           phase<kUpdatePack>(array) == phase<kUpdatePack>(static_cast<const Grad*>(range.grad));
  };
  return agrees(static_cast<const State*>(range.exp_avg)) &&
         agrees(static_cast<const State*>(range.exp_avg_sq)) &&
         agrees(range.master) &&
         agrees(static_cast<const Weight*>(range.weight));
}

template <class Variant, class Grad, class Weight>
__global__ void __launch_bounds__(kThreads) update_kernel(const Table table) {
  const unsigned number = range_of(table, blockIdx.x);
  const Range range = table.ranges[number];
  const std::size_t begin = std::size_t{blockIdx.x - table.first_block[number]} * kUpdateBlock;
  const unsigned count = range.length - begin < kUpdateBlock ? range.length - begin : kUpdateBlock;

  const Grad* grad = static_cast<const Grad*>(range.grad) + begin;
  const unsigned head = (kUpdatePack - phase<kUpdatePack>(grad)) % kUpdatePack;
  const bool packs = in_phase<typename Variant::State, Grad, Weight>(range) && count > head;
  const unsigned body = packs ? (count - head) / kUpdatePack * kUpdatePack : 0;

  each_thread([&](unsigned thread) {
    for (unsigned i = thread * kUpdatePack; i < body; i += kThreads * kUpdatePack) {
      update_pack<kUpdatePack, Variant, Grad, Weight>(range, begin + head + i);
    }
    for (unsigned i = thread; i < count - body; i += kThreads) {
      update_pack<1, Variant, Grad, Weight>(range, begin + (i < head ? i : body + i));
    }
  });
}

}  // namespace zeroimpl::cuda
