// Stochastic rounding to 16 bits, shared by the CPU and CUDA kernels.
//
// Note [Stochastic rounding]
// bf16 values lie 0.4% to 0.8% apart, so rounding to nearest would undo a decay by beta2 = 0.999
// at every step, and most updates of a 16-bit master. Both are instead rounded up or down with the
// odds that keep their expected value: 16 bits of noise are added, and the low bits are dropped.
//
// The noise is a function of the array and of a counter, which the caller makes of the step and the
// element's index in its parameter. So Note [Same bits everywhere] still holds, and there is no
// generator to save. A hash for each element would cost the CPU as much as Adam does. So counters
// come in runs of 256, and one hash picks a line for the whole run:
//
//   noise = (start + slope * place in the run) mod 2^16
//
// Each element's noise is then uniform, and independent from step to step and from array to array.
// Within a run, the upper 9 bits of any two elements' noise are independent too. So a sum of
// rounding errors has the mean and the variance that it would have with a hash for each element.
//
// V is a vector type or a plain float, and Bits has a std::uint32_t for each of its lanes.
#pragma once

#include <cstdint>
#include <cstring>

#include "dtype.h"
#include "update.h"

namespace zeroimpl {

// These numbers are shared with zeroimpl/kernels/fallback.py.
constexpr std::uint32_t kNoiseRun = 256;
enum class Rounded : std::uint32_t { exp_avg, exp_avg_sq, master };

struct NoiseLine {
  std::uint32_t start, slope;  // only the low 16 bits count
};

// Returns the line that starts at `counter`, and holds until the end of its run.
ZEROIMPL_ANY_DEVICE NoiseLine noise_line(Rounded array, std::uint32_t counter) {
  const std::uint32_t place = counter % kNoiseRun;
  std::uint32_t hash = counter - place + static_cast<std::uint32_t>(array);
  hash = (hash ^ (hash >> 16)) * 0x85EBCA6Bu;  // MurmurHash3's finaliser
  hash = (hash ^ (hash >> 13)) * 0xC2B2AE35u;
  hash ^= hash >> 16;
  return {hash + (hash >> 16) * place, hash >> 16};
}

template <class Bits, class V>
ZEROIMPL_ANY_DEVICE Bits bits_of(V value) {
  static_assert(sizeof(Bits) == sizeof(V));
  Bits bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <class V, class Bits>
ZEROIMPL_ANY_DEVICE V floats_of(Bits bits) {
  V value(0.0f);
  memcpy(static_cast<void*>(&value), &bits, sizeof bits);
  return value;
}

// Rounding adds to a float's bits, and a carry out of a NaN's payload would make it a number. So
// every NaN must first become this one, which has no payload.
template <class V>
ZEROIMPL_ANY_DEVICE V with_plain_nans(V value) {
  return if_equal(value, value, value, V(floats_of<float>(0x7FC00000u)));
}

template <class V, class Bits>
ZEROIMPL_ANY_DEVICE V round_with(Bits, V value, float) {
  return value;
}

// Returns floats whose upper halves are the rounded values. The noise must be below 2^16.
template <class V, class Bits>
ZEROIMPL_ANY_DEVICE V round_with(Bits noise, V value, BFloat16) {
  return floats_of<V>(bits_of<Bits>(value) + noise);
}

// Returns floats that fp16 holds exactly, or that are beyond its range. It has 13 fewer mantissa
// bits than fp32. Its subnormals have the spacing of its smallest normal numbers, so they are moved
// there to be rounded.
template <class V, class Bits>
ZEROIMPL_ANY_DEVICE V round_with(Bits noise, V value, Float16) {
  const V zero(0.0f), up(0x1p-14f), down(-0x1p-14f);
  const V shift =
      if_less(value, zero, if_less(down, value, down, zero), if_less(value, up, up, zero));
  const V moved = with_plain_nans(value + shift);  // a GPU's addition gives a NaN a payload
  return floats_of<V>((bits_of<Bits>(moved) + (noise >> 3)) & 0xFFFFE000u) - shift;
}

}  // namespace zeroimpl
