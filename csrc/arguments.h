// From the integers and tuples that Python passes to what the kernels take.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "adam.h"
#include "dtype.h"

namespace zeroimpl {

using Address = std::uintptr_t;

// The fields of AdamRange, in order.
using AdamRow = std::tuple<Address, Address, Address, Address, Address, std::size_t, int, int, bool,
                           std::array<float, 10>>;

inline DType to_dtype(int code) {
  if (code < 0 || code > static_cast<int>(DType::float16)) {
    throw std::invalid_argument("unknown dtype code " + std::to_string(code));
  }
  return static_cast<DType>(code);
}

inline AdamRange to_range(const AdamRow& row) {
  const auto& [master, grad, exp_avg, exp_avg_sq, weight, length, grad_dtype, weight_dtype,
               keep_edits, c] = row;
  if (length && !(master && grad && exp_avg && exp_avg_sq && (weight || !keep_edits))) {
    throw std::invalid_argument("an Adam range has a null address");
  }
  return {reinterpret_cast<float*>(master),
          reinterpret_cast<const void*>(grad),
          reinterpret_cast<float*>(exp_avg),
          reinterpret_cast<float*>(exp_avg_sq),
          reinterpret_cast<void*>(weight),
          length,
          to_dtype(grad_dtype),
          to_dtype(weight_dtype),
          keep_edits,
          {c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9]}};
}

inline std::vector<AdamRange> to_ranges(const std::vector<AdamRow>& rows) {
  std::vector<AdamRange> ranges;
  ranges.reserve(rows.size());
  for (const AdamRow& row : rows) ranges.push_back(to_range(row));
  return ranges;
}

}  // namespace zeroimpl
