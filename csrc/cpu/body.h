// The kernels, written once over a vector type. See Note [One symbol per path].
//
// A vector type V holds V::lanes floats and provides:
//   V(float), + - * /, sqrt(v), and the floats themselves as v.raw
//   V::load(from), v.store(to)    for float, BFloat16 and Float16, at any alignment;
//                                 stores round to nearest, ties to even
//   if_equal(a, b, then, other)   lane by lane, as is if_less
//   V::Sums                       V::lanes doubles, with add_squares(v) and store(to)
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "update.h"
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

// Returns the master where it still rounds to the weight, and the weight where that was edited.
template <class Weight, class V>
inline V with_edits(V master, V weight) {
  Weight rounded[V::lanes];
  master.store(rounded);
  return if_equal(V::load(rounded), weight, master, weight);
}

template <class V>
struct BitsOf {
  typedef std::uint32_t Type __attribute__((vector_size(sizeof(V))));
};

// Rounds both moments to bf16 values: see Note [Stochastic rounding]. `counter` is for lane 0.
template <class V>
inline void round_state(std::uint32_t counter, V& exp_avg, V& exp_avg_sq) {
  using Bits = typename BitsOf<V>::Type;
  static constexpr std::uint32_t kLanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static_assert(sizeof(Bits) <= sizeof kLanes);
  const auto round = [](Bits noise, V value) {
    Bits bits;
    V rounded = value;
    std::memcpy(&bits, &value.raw, sizeof bits);
    bits = round_with(noise, bits);
    std::memcpy(&rounded.raw, &bits, sizeof bits);
    return if_equal(value, value, rounded, value);
  };
  Bits lanes;
  std::memcpy(&lanes, kLanes, sizeof lanes);
  const Bits noise = noise_of(lanes + counter);
  exp_avg = round(noise, exp_avg);
  exp_avg_sq = round(noise >> 16, exp_avg_sq);
}

// The weights are written one strip behind the update, from masters that are still in the L1 cache.
// Rounding each at once would wait on the square root and the division, and make the loop slower
// than memory.
// `range` comes by value: the compiler then knows that no store changes it.
// With this many loops in a file, the compiler would stop inlining unless it is told to.
template <class V, class Variant, class Grad, class Weight>
[[gnu::flatten]] void update_loop(const Range range, const Target target, std::size_t begin,
                                  std::size_t end) {
  const auto* grad = static_cast<const Grad*>(range.grad);
  auto* first = static_cast<typename Variant::State*>(range.exp_avg);
  auto* second = static_cast<typename Variant::State*>(range.exp_avg_sq);
  auto* new_master = static_cast<float*>(target.master);
  auto* new_first = static_cast<typename Variant::State*>(target.exp_avg);
  auto* new_second = static_cast<typename Variant::State*>(target.exp_avg_sq);
  auto* weight = static_cast<Weight*>(range.weight);

  const auto update = [=](auto here) {
    const Rule rule = Variant::only_adam ? Rule::adam : range.rule;
    here.prefetch(grad);
    here.prefetch(range.master);
    if (has_exp_avg(rule)) here.prefetch(first);
    if (has_exp_avg_sq(rule)) here.prefetch(second);
    if (weight) here.prefetch(weight);
    V master = here.load(range.master);
    V exp_avg = has_exp_avg(rule) ? here.load(first) : V(0.0f);
    V exp_avg_sq = has_exp_avg_sq(rule) ? here.load(second) : V(0.0f);
    if (range.keep_edits) master = with_edits<Weight>(master, here.load(weight));
    apply(rule, range.coefficients, here.load(grad), master, exp_avg, exp_avg_sq);
    if constexpr (Variant::rounds) round_state(range.counter + here.index, exp_avg, exp_avg_sq);
    here.store(new_master, master);
    if (has_exp_avg(rule)) here.store(new_first, exp_avg);
    if (has_exp_avg_sq(rule)) here.store(new_second, exp_avg_sq);
  };
  const auto round = [=](auto here) { here.store(weight, here.load(new_master)); };

  constexpr std::size_t kStrip = 256;
  for (std::size_t start = begin; start < end; start += kStrip) {
    const std::size_t stop = end - start < kStrip ? end : start + kStrip;
    for_each_vector<V>(start, stop, update);
    if (weight) for_each_vector<V>(start, stop, round);
  }
}

template <class V>
void update_kernel(const Range& range, const Target& target, std::size_t begin, std::size_t end) {
  with_types(range, [&](auto variant, auto grad, auto weight) {
    update_loop<V, decltype(variant), decltype(grad), decltype(weight)>(range, target, begin, end);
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
  return {name, update_kernel<V>, squared_norm_kernel<V>};
}

}  // namespace zeroimpl
