// The kernels, written once over a vector type. See Note [One symbol per path].
//
// A vector type V holds V::lanes floats and provides:
//   V(float), + - * /, sqrt(v)
//   V::load(from), v.store(to)    for float, BFloat16 and Float16, at any alignment;
//                                 stores round to nearest, ties to even
//   if_equal(a, b, then, other)   lane by lane
//   V::Sums                       V::lanes doubles, with add_squares(v) and store(to)
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "adam.h"
#include "cpu/path.h"
#include "dtype.h"

namespace zeroimpl {

// The elements [index, index + V::lanes) of any array.
template <class V>
struct WholeVector {
  std::size_t index;

  template <class T>
  V load(const T* array) const {
    return V::load(array + index);
  }

  template <class T>
  void store(T* array, V value) const {
    value.store(array + index);
  }

  // Asks for memory that the loop will soon reach. A prefetch beyond an array's end is harmless.
  template <class T>
  void prefetch(const T* array) const {
    constexpr std::size_t kAhead = 384;
    const auto address = reinterpret_cast<std::uintptr_t>(array) + (index + kAhead) * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }
};

// Fewer elements than a vector holds. They pass through a zero-padded copy, so that the end of a
// range runs the same instructions as the rest and touches no memory beyond it.
template <class V>
struct PartialVector {
  std::size_t index;
  std::size_t count;

  template <class T>
  V load(const T* array) const {
    T padded[V::lanes] = {};
    std::memcpy(padded, array + index, count * sizeof(T));
    return V::load(padded);
  }

  template <class T>
  void store(T* array, V value) const {
    T padded[V::lanes];
    value.store(padded);
    std::memcpy(array + index, padded, count * sizeof(T));
  }

  void prefetch(const void*) const {}
};

// Calls `visit` with a WholeVector or a PartialVector for each stretch of [begin, end), in order.
template <class V, class Visit>
inline void for_each_vector(std::size_t begin, std::size_t end, const Visit& visit) {
  std::size_t index = begin;
  for (; index + V::lanes <= end; index += V::lanes) visit(WholeVector<V>{index});
  if (index < end) visit(PartialVector<V>{index, end - index});
}

// The master wherever it still rounds to the weight, and the weight wherever that was edited.
template <class Weight, class V>
inline V with_edits(V master, V weight) {
  Weight rounded[V::lanes];
  master.store(rounded);
  return if_equal(V::load(rounded), weight, master, weight);
}

// The weight is rounded a strip behind the update, from the first-level cache. Done at once, the
// rounding would queue behind the square root and the division, and the loop would trail memory.
// `range` comes by value: the compiler then knows that no store changes it.
template <class V, class Grad, class Weight>
void adam_loop(const AdamRange range, std::size_t begin, std::size_t end) {
  const auto* grad = static_cast<const Grad*>(range.grad);
  auto* weight = static_cast<Weight*>(range.weight);

  const auto update = [=](auto here) {
    here.prefetch(grad);
    here.prefetch(range.master);
    here.prefetch(range.exp_avg);
    here.prefetch(range.exp_avg_sq);
    if (weight) here.prefetch(weight);
    V master = here.load(range.master);
    V exp_avg = here.load(range.exp_avg);
    V exp_avg_sq = here.load(range.exp_avg_sq);
    if (range.keep_edits) master = with_edits<Weight>(master, here.load(weight));
    adam_update(range.coefficients, here.load(grad), master, exp_avg, exp_avg_sq);
    here.store(range.master, master);
    here.store(range.exp_avg, exp_avg);
    here.store(range.exp_avg_sq, exp_avg_sq);
  };
  const auto round = [=](auto here) { here.store(weight, here.load(range.master)); };

  constexpr std::size_t kStrip = 256;
  for (std::size_t start = begin; start < end; start += kStrip) {
    const std::size_t stop = end - start < kStrip ? end : start + kStrip;
    for_each_vector<V>(start, stop, update);
    if (weight) for_each_vector<V>(start, stop, round);
  }
}

template <class V>
void adam_kernel(const AdamRange& range, std::size_t begin, std::size_t end) {
  with_element_type(range.grad_dtype, [&](auto grad) {
    with_element_type(range.weight_dtype, [&](auto weight) {
      adam_loop<V, decltype(grad), decltype(weight)>(range, begin, end);
    });
  });
}

// Element i goes to sum i % kSums on every path, which fixes the order of the additions. The
// square of a float is exact in double, so it cannot overflow and fusing the add changes nothing.
template <class V, class T>
double squared_norm_loop(const T* data, std::size_t length) {
  constexpr std::size_t kSums = 32;
  constexpr std::size_t kVectors = kSums / V::lanes;
  typename V::Sums sums[kVectors];
  const auto add_row = [&](const T* row) {
    for (std::size_t k = 0; k < kVectors; ++k) sums[k].add_squares(V::load(row + k * V::lanes));
  };

  std::size_t index = 0;
  for (; index + kSums <= length; index += kSums) {
    WholeVector<V>{index}.prefetch(data);
    add_row(data + index);
  }
  T padded[kSums] = {};
  std::memcpy(padded, data + index, (length - index) * sizeof(T));
  add_row(padded);

  double lanes[kSums];
  for (std::size_t k = 0; k < kVectors; ++k) sums[k].store(lanes + k * V::lanes);
  double total = 0.0;
  for (double lane : lanes) total += lane;
  return total;
}

template <class V>
double squared_norm_kernel(const void* data, DType dtype, std::size_t begin, std::size_t end) {
  return with_element_type(dtype, [&](auto element) {
    return squared_norm_loop<V>(static_cast<const decltype(element)*>(data) + begin, end - begin);
  });
}

template <class V>
constexpr Path make_path(const char* name) {
  return {name, adam_kernel<V>, squared_norm_kernel<V>};
}

}  // namespace zeroimpl
