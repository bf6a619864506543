// The squared norm, in two launches: a sum for each block, and then one block adds those up.
//
// The order of the additions depends on the length and the dtype alone: not on the card, the
// address or the order in which blocks run. The square of a float is exact in double, so the sum is
// finite exactly when the elements are.
#pragma once

#include <math.h>

#include <cstddef>

#include "cuda/pack.cuh"

namespace zeroimpl::cuda {

// Blocks take rounds in turn. In a round, each thread has this many packs in flight.
constexpr unsigned kNormLoads = 4;

template <class T>
constexpr unsigned kNormPack = kWidestPack / sizeof(T);

template <class T>
constexpr unsigned kNormRound = kNormLoads * kThreads * kNormPack<T>;  // in elements

// Writes the sum of `term(thread)` over the block's threads, added as a binary tree.
template <class Term>
__device__ void sum_over_block(double* to, Term term) {
  __shared__ double sums[kThreads];
  each_thread([&](unsigned thread) { sums[thread] = term(thread); });
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    each_thread([&](unsigned thread) {
      if (thread < half) sums[thread] += sums[thread + half];
    });
  }
  each_thread([&](unsigned thread) {
    if (thread == 0) *to = sums[0];
  });
}

template <class T>
__device__ double add_square(double sum, T element) {
  const double value = widen(element);
  return fma(value, value, sum);
}

// Adds one thread's share of the round that starts at `data`, where `left` elements remain.
template <class T>
__device__ double add_round(double sum, const T* data, std::size_t left, unsigned thread) {
  constexpr unsigned N = kNormPack<T>;
  const auto start = [&](unsigned k) { return (k * kThreads + thread) * N; };
  if (phase<N>(data) == 0 && left >= kNormRound<T>) {
    Pack<T, N> packs[kNormLoads];
    for (unsigned k = 0; k < kNormLoads; ++k) packs[k] = load<N>(data + start(k));
    for (unsigned k = 0; k < kNormLoads; ++k) {
      for (unsigned i = 0; i < N; ++i) sum = add_square(sum, packs[k].at[i]);
    }
  } else {
    for (unsigned k = 0; k < kNormLoads; ++k) {
      for (unsigned i = start(k); i < start(k) + N && i < left; ++i) sum = add_square(sum, data[i]);
    }
  }
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    squares_kernel(const T* data, std::size_t length, double* block_sums) {
  sum_over_block(block_sums + blockIdx.x, [&](unsigned thread) {
    const std::size_t stride = std::size_t{gridDim.x} * kNormRound<T>;
    double sum = 0.0;
    for (std::size_t at = std::size_t{blockIdx.x} * kNormRound<T>; at < length; at += stride) {
      sum = add_round(sum, data + at, length - at, thread);
    }
    return sum;
  });
}

__global__ void __launch_bounds__(kThreads)
    total_kernel(const double* block_sums, unsigned count, double* total) {
  sum_over_block(total, [&](unsigned thread) {
    double sum = 0.0;
    for (unsigned i = thread; i < count; i += kThreads) sum += block_sums[i];
    return sum;
  });
}

}  // namespace zeroimpl::cuda
