// The arithmetic of Adam and AdamW, free of any device or instruction set.
#pragma once

#include <math.h>

#include <cstddef>

#include "dtype.h"

#ifdef __CUDACC__
#define ZEROIMPL_ANY_DEVICE __host__ __device__
#else
#define ZEROIMPL_ANY_DEVICE
#endif

namespace zeroimpl {

// What one update multiplies by. The caller works these out in double precision.
struct AdamCoefficients {
  float grad_scale;       // unscales and clips; negative to maximize
  float l2;               // Adam's weight decay, else 0
  float decay;            // AdamW's 1 - lr * weight decay, else 1
  float beta1;
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float root_correction;  // 1 / sqrt(1 - beta2^step)
  float eps;
  float step_size;        // lr / (1 - beta1^step)
};

// A run of elements that share their coefficients.
struct AdamRange {
  float* master;
  const void* grad;
  float* exp_avg;
  float* exp_avg_sq;
  void* weight;  // receives the rounded master; may be null
  std::size_t length;
  DType grad_dtype;
  DType weight_dtype;
  bool keep_edits;  // start from the weight wherever it is no longer the rounded master
  AdamCoefficients coefficients;
};

// Note [Same bits everywhere]
// Each operation below is one correctly rounded IEEE operation, and the build forbids fusing a
// multiply with an add. An element's result therefore depends on nothing but its inputs: not on
// the device, the vector path, the thread count or where a range was cut. Memory sets the speed,
// so fused or approximate instructions would gain little.
//
// V is a vector type or a plain float.
template <class V>
ZEROIMPL_ANY_DEVICE inline void adam_update(const AdamCoefficients& c, V grad, V& master,
                                            V& exp_avg, V& exp_avg_sq) {
  grad = grad * V(c.grad_scale);
  if (c.l2 != 0.0f) grad = grad + V(c.l2) * master;
  exp_avg = V(c.beta1) * exp_avg + V(c.one_minus_beta1) * grad;
  exp_avg_sq = V(c.beta2) * exp_avg_sq + V(c.one_minus_beta2) * grad * grad;
  const V denominator = sqrt(exp_avg_sq) * V(c.root_correction) + V(c.eps);
  master = V(c.decay) * master - V(c.step_size) * exp_avg / denominator;
}

}  // namespace zeroimpl
