// The optimizers' arithmetic for one element or one vector, shared by the CPU and CUDA kernels.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>

#include "dtype.h"

// `static`: see Note [One symbol per path].
#ifdef __CUDACC__
#define ZEROIMPL_ANY_DEVICE static inline __host__ __device__
#else
#define ZEROIMPL_ANY_DEVICE static inline
#endif

namespace zeroimpl {

// The numbers are shared with zeroimpl/kernels/coefficients.py.
enum class Rule : std::uint8_t { adam, lion, momentum, nesterov, adagrad, sgd };

// The two arrays of state have Adam's names. SGD's momentum is the first, Adagrad's sum the second.
ZEROIMPL_ANY_DEVICE bool has_exp_avg(Rule rule) { return rule <= Rule::nesterov; }
ZEROIMPL_ANY_DEVICE bool has_exp_avg_sq(Rule rule) {
  return rule == Rule::adam || rule == Rule::adagrad;
}

// The constants of one update. The Python caller computes them in double precision.
struct Coefficients {
  float grad_scale;       // unscales and clips; negative to maximize
  float l2;               // weight decay that joins the gradient, else 0
  float decay;            // 1 - lr * decoupled weight decay, else 1
  float beta1;            // for SGD, the momentum
  float one_minus_beta1;  // for SGD, 1 - dampening
  float beta2;
  float one_minus_beta2;
  float root_correction;  // 1 / sqrt(1 - beta2^step)
  float eps;
  float step_size;        // lr, with Adam's bias correction or Adagrad's decay
};

// A run of elements that share their rule and coefficients.
struct Range {
  float* master;  // null if the weight is its own master, which then has 16 bits
  const void* grad;
  void* exp_avg;  // either may be null if the rule does not have it
  void* exp_avg_sq;
  void* weight;  // receives the rounded master; may be null
  std::size_t length;
  DType grad_dtype;
  DType weight_dtype;
  DType state_dtype;  // float32 or bfloat16
  Rule rule;
  bool keep_edits;        // start from the weight wherever it is no longer the rounded master
  std::uint32_t counter;  // of the first element: see rounding.h
  Coefficients coefficients;
};

// The compile-time variant of a loop. Adam has specialised loops. The other rules share theirs and
// branch at run time, since a loop for each would triple the build time.
template <class Element, bool kOnlyAdam>
struct Variant {
  using State = Element;
  static constexpr bool only_adam = kOnlyAdam;
  static constexpr bool rounds = sizeof(State) < sizeof(float);
};

// Calls `function` with values of the range's Variant, gradient type and weight type.
template <class Function>
auto with_types(const Range& range, Function function) {
  return with_element_type(range.grad_dtype, [&](auto grad) {
    return with_element_type(range.weight_dtype, [&](auto weight) {
      if (range.state_dtype == DType::bfloat16) {
        if (range.rule == Rule::adam) return function(Variant<BFloat16, true>{}, grad, weight);
        return function(Variant<BFloat16, false>{}, grad, weight);
      }
      if (range.rule == Rule::adam) return function(Variant<float, true>{}, grad, weight);
      return function(Variant<float, false>{}, grad, weight);
    });
  });
}

ZEROIMPL_ANY_DEVICE float if_equal(float a, float b, float then, float other) {
  return a == b ? then : other;
}

ZEROIMPL_ANY_DEVICE float if_less(float a, float b, float then, float other) {
  return a < b ? then : other;
}

// Returns 1 or -1, except that a zero or a NaN stays what it is.
template <class V>
ZEROIMPL_ANY_DEVICE V sign(V value) {
  return if_less(V(0.0f), value, V(1.0f), if_less(value, V(0.0f), V(-1.0f), value));
}

// Note [Same bits everywhere]
// Each operation below is one correctly rounded IEEE operation, and the build forbids fusing a
// multiply with an add. An element's result therefore depends on nothing but its inputs: not on
// the device, the vector path, the thread count or where a range was cut. Memory sets the speed,
// so fused or approximate instructions would gain little.
//
// V is a vector type or a plain float.
template <class V>
ZEROIMPL_ANY_DEVICE void apply(Rule rule, const Coefficients& c, V grad, V& master, V& exp_avg,
                               V& exp_avg_sq) {
  grad = grad * V(c.grad_scale);
  if (c.l2 != 0.0f) grad = grad + V(c.l2) * master;
  const V average = V(c.beta1) * exp_avg + V(c.one_minus_beta1) * grad;
  V change = V(c.step_size);
  if (rule == Rule::adam) {
    exp_avg = average;
    exp_avg_sq = V(c.beta2) * exp_avg_sq + V(c.one_minus_beta2) * grad * grad;
    change = change * exp_avg / (sqrt(exp_avg_sq) * V(c.root_correction) + V(c.eps));
  } else if (rule == Rule::lion) {
    exp_avg = V(c.beta2) * exp_avg + V(c.one_minus_beta2) * grad;
    change = change * sign(average);
  } else if (rule == Rule::adagrad) {
    exp_avg_sq = exp_avg_sq + grad * grad;
    change = change * grad / (sqrt(exp_avg_sq) + V(c.eps));
  } else if (rule == Rule::sgd) {
    change = change * grad;
  } else {
    exp_avg = average;
    change = change * (rule == Rule::nesterov ? grad + V(c.beta1) * exp_avg : exp_avg);
  }
  master = V(c.decay) * master - change;
}

}  // namespace zeroimpl
