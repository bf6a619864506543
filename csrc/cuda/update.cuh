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
#include <cstring>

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

// Rounds a pack's values one after the other: see Note [Stochastic rounding].
class Rounder {
 public:
  __device__ Rounder(Rounded array, std::uint32_t counter)
      : array_(array), counter_(counter), line_(noise_line(array, counter)) {}

  __device__ void operator()(float value, float& to) { to = value; }
  __device__ void operator()(float value, BFloat16& to) {
    to.bits = bits_of<std::uint32_t>(round_with(next(), with_plain_nans(value), to)) >> 16;
  }
  __device__ void operator()(float value, Float16& to) {
    narrow(round_with(next(), value, to), to);
  }

 private:
  __device__ std::uint32_t next() {
    const std::uint32_t noise = line_.start & 0xFFFFu;
    line_.start += line_.slope;
    if (++counter_ % kNoiseRun == 0) line_ = noise_line(array_, counter_);
    return noise;
  }

  Rounded array_;
  std::uint32_t counter_;
  NoiseLine line_;
};

// Updates the elements [index, index + N). All the loads come first, so that they overlap.
template <unsigned N, class Variant, class Grad, class Weight>
__device__ void update_pack(const Range& range, std::size_t index) {
  using State = typename Variant::State;
  const Rule rule = Variant::only_adam ? Rule::adam : range.rule;
  const bool has_master = sizeof(Weight) == sizeof(float) || range.master;
  const bool reads_weight = range.keep_edits || !has_master;
  const auto grad = load<N>(static_cast<const Grad*>(range.grad) + index);
  Pack<float, N> master{};
  if (has_master) master = load<N>(range.master + index);
  Pack<State, N> first{}, second{};
  if (has_exp_avg(rule)) first = load<N>(static_cast<const State*>(range.exp_avg) + index);
  if (has_exp_avg_sq(rule)) second = load<N>(static_cast<const State*>(range.exp_avg_sq) + index);
  Pack<Weight, N> weight{};
  if (reads_weight) weight = load<N>(static_cast<const Weight*>(range.weight) + index);

  const std::uint32_t counter = range.counter + index;
  Rounder round_first(Rounded::exp_avg, counter), round_second(Rounded::exp_avg_sq, counter);
  for (unsigned i = 0; i < N; ++i) {
    const bool edited = is_edited(weight.at[i], master.at[i]);
    if (!has_master || (range.keep_edits && edited)) master.at[i] = widen(weight.at[i]);
    float exp_avg = widen(first.at[i]), exp_avg_sq = widen(second.at[i]);
    apply(rule, range.coefficients, widen(grad.at[i]), master.at[i], exp_avg, exp_avg_sq);
    round_first(exp_avg, first.at[i]);
    round_second(exp_avg_sq, second.at[i]);
  }
  if (has_master) {
    for (unsigned i = 0; i < N; ++i) narrow(master.at[i], weight.at[i]);
    store(range.master + index, master);
  } else {
    Rounder round(Rounded::master, counter);
    for (unsigned i = 0; i < N; ++i) round(master.at[i], weight.at[i]);
  }

  if (has_exp_avg(rule)) store(static_cast<State*>(range.exp_avg) + index, first);
  if (has_exp_avg_sq(rule)) store(static_cast<State*>(range.exp_avg_sq) + index, second);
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
