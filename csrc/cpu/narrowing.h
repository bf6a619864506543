// Prepares fp32 vectors for a Pair to store in 16 bits. Any NaN in them must be plain.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/vectors.h"
#include "dtype.h"
#include "rounding.h"

namespace zeroimpl {

// Returns floats that a Pair stores as the nearest T, with ties to even. For bf16, it adds just
// under a half, plus the lowest bit that stays. A carry correctly raises the exponent.
template <class T, class V>
inline V for_nearest(V value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = bits_of<typename Integers<V>::Bits>(value);
    return floats_of<V>(bits + 0x7FFFu + ((bits >> 16) & 1u));
  } else {
    return value;
  }
}

// Returns the nearest T, as floats.
template <class T, class V>
inline V nearest(V value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = bits_of<typename Integers<V>::Bits>(for_nearest<T>(with_plain_nans(value)));
    return floats_of<V>(bits & 0xFFFF0000u);
  } else {
    T rounded[V::lanes];
    value.store(rounded);
    return V::load(rounded);
  }
}

template <class V>
[[gnu::cold, gnu::noinline]] void make_nans_plain(float* values, std::size_t count) {
  for_each_vector<V>(0, count, [=](auto here) {
    here.store(values, with_plain_nans(here.load(values)));
  });
}

template <class T, class V>
inline Pair<V> for_nearest(Pair<V> values) {
  return {for_nearest<T>(values.low), for_nearest<T>(values.high)};
}

// Rounds the successive vectors of one run of counters: see Note [Stochastic rounding].
template <class V, class T>
class Rounder {
 public:
  Rounder(Rounded array, std::uint32_t counter) {
    const NoiseLine line = noise_line(array, counter);
    Bits lanes{};
    for (std::size_t lane = 0; lane < V::lanes; ++lane) lanes[lane] = lane;
    noise_ = (line.start + lanes * line.slope) & 0xFFFFu;
    stride_ = Bits{} + (line.slope * std::uint32_t{V::lanes} & 0xFFFFu);
  }

  Pair<V> operator()(Pair<V> values) { return {round(values.low), round(values.high)}; }

 private:
  using Bits = typename Integers<V>::Bits;
  using Halves = typename Integers<V>::Halves;

  V round(V value) {
    value = round_with(noise_, value, T{});
    noise_ = Bits(Halves(noise_) + Halves(stride_));  // which keeps each lane below 2^16
    return value;
  }

  Bits noise_, stride_;
};

}  // namespace zeroimpl
