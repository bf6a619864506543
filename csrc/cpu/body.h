// The kernels, written once over a vector type: see cpu/vectors.h and Note [One symbol per path].
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "update.h"
#include "cpu/narrowing.h"
#include "cpu/path.h"
#include "cpu/vectors.h"
#include "dtype.h"
#include "rounding.h"

namespace zeroimpl {

// A range is updated a strip at a time. The first loop leaves all results in fp32, and a second
// rounds them to 16 bits while they are still in the L1 cache. Rounding each at once would wait on
// the square root and the division, and make the loop slower than memory.
constexpr std::size_t kStrip = kNoiseRun;

// The first loop, over the elements [start, start + count). The three results start at index 0.
template <class V, class Variant, class Grad, class Weight>
inline void compute_strip(const Range& range, std::size_t start, std::size_t count,
                          float* new_master, float* new_first, float* new_second) {
  const auto* grad = static_cast<const Grad*>(range.grad);
  const auto* first = static_cast<const typename Variant::State*>(range.exp_avg);
  const auto* second = static_cast<const typename Variant::State*>(range.exp_avg_sq);
  const auto* weight = static_cast<const Weight*>(range.weight);
  const Rule rule = Variant::only_adam ? Rule::adam : range.rule;

  V total(0.0f);
  for_each_vector<V>(0, count, [&](auto in_strip) {
    auto here = in_strip;
    here.index += start;
    here.prefetch(grad);
    if (range.master) here.prefetch(range.master);
    if (has_exp_avg(rule)) here.prefetch(first);
    if (has_exp_avg_sq(rule)) here.prefetch(second);
    if (weight) here.prefetch(weight);
    V master = range.master ? here.load(range.master) : here.load(weight);
    V exp_avg = has_exp_avg(rule) ? here.load(first) : V(0.0f);
    V exp_avg_sq = has_exp_avg_sq(rule) ? here.load(second) : V(0.0f);
    if (range.keep_edits) {  // the master where it still rounds to the weight, else the weight
      const V edited = here.load(weight);
      master = if_equal(nearest<Weight>(master), edited, master, edited);
    }
    apply(rule, range.coefficients, here.load(grad), master, exp_avg, exp_avg_sq);
    total = total + master;
    in_strip.store(new_master, master);
    if (has_exp_avg(rule)) in_strip.store(new_first, exp_avg);
    if (has_exp_avg_sq(rule)) in_strip.store(new_second, exp_avg_sq);
  });

  // A NaN that came in with a payload has reached the master too, so one test finds them all.
  if (has_nan(total)) {
    make_nans_plain<V>(new_master, count);
    if (has_exp_avg(rule)) make_nans_plain<V>(new_first, count);
    if (has_exp_avg_sq(rule)) make_nans_plain<V>(new_second, count);
  }
}

// `range` and `target` come by value: the compiler then knows that no store changes them.
// With this many loops in a file, the compiler would stop inlining unless it is told to.
template <class V, class Variant, class Grad, class Weight>
[[gnu::flatten]] void update_loop(const Range range, const Target target, std::size_t begin,
                                  std::size_t end) {
  const Rule rule = Variant::only_adam ? Rule::adam : range.rule;
  const bool rounds_master = sizeof(Weight) < sizeof(float) && !range.master;
  alignas(64) float unrounded[3][kStrip];

  for (std::size_t start = begin, count; start < end; start += count) {
    const std::uint32_t counter = range.counter + start;
    // A strip that needs noise ends with its run of counters.
    count = kStrip - (Variant::rounds || rounds_master ? counter % kNoiseRun : 0);
    if (count > end - start) count = end - start;

    // Results that stay in fp32 go straight to their arrays.
    const auto at = [&](void* array) { return static_cast<float*>(array) + start; };
    float* master = rounds_master ? unrounded[0] : at(target.master);
    float* first = Variant::rounds || !has_exp_avg(rule) ? unrounded[1] : at(target.exp_avg);
    float* second = Variant::rounds || !has_exp_avg_sq(rule) ? unrounded[2] : at(target.exp_avg_sq);
    compute_strip<V, Variant, Grad, Weight>(range, start, count, master, first, second);

    Rounder<V, BFloat16> round_first(Rounded::exp_avg, counter);
    Rounder<V, BFloat16> round_second(Rounded::exp_avg_sq, counter);
    Rounder<V, Weight> round_master(Rounded::master, counter);
    for_each_vector<Pair<V>>(0, count, [&](auto in_strip) {
      auto here = in_strip;
      here.index += start;
      if (Variant::rounds && has_exp_avg(rule)) {
        here.store(static_cast<BFloat16*>(target.exp_avg), round_first(in_strip.load(first)));
      }
      if (Variant::rounds && has_exp_avg_sq(rule)) {
        here.store(static_cast<BFloat16*>(target.exp_avg_sq), round_second(in_strip.load(second)));
      }
      if (rounds_master) {
        here.store(static_cast<Weight*>(target.master), round_master(in_strip.load(master)));
      } else if (range.weight) {
        here.store(static_cast<Weight*>(range.weight), for_nearest<Weight>(in_strip.load(master)));
      }
    });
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
