// Checks the integers and tuples that Python passes, and converts them to the kernels' types.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "update.h"
#include "dtype.h"

namespace zeroimpl {

using Address = std::uintptr_t;

// The fields of Range, in order.
using Row = std::tuple<Address, Address, Address, Address, Address, std::size_t, int, int, int, int,
                       bool, std::uint32_t, std::array<float, 10>>;

inline DType to_dtype(int code) {
  if (code < 0 || code > static_cast<int>(DType::float16)) {
    throw std::invalid_argument("unknown dtype code " + std::to_string(code));
  }
  return static_cast<DType>(code);
}

inline Rule to_rule(int code) {
  if (code < 0 || code > static_cast<int>(Rule::sgd)) {
    throw std::invalid_argument("unknown rule code " + std::to_string(code));
  }
  return static_cast<Rule>(code);
}

inline Range to_range(const Row& row) {
  const auto& [master, grad, exp_avg, exp_avg_sq, weight, length, grad_dtype, weight_dtype,
               state_dtype, rule_code, keep_edits, counter, c] = row;
  const Rule rule = to_rule(rule_code);
  const bool has_state = (exp_avg || !has_exp_avg(rule)) && (exp_avg_sq || !has_exp_avg_sq(rule));
  const bool has_master = master || (weight && to_dtype(weight_dtype) != DType::float32);
  if (length && !(has_master && grad && has_state && (weight || !keep_edits))) {
    throw std::invalid_argument("a range has a null address");
  }
  if (to_dtype(state_dtype) == DType::float16) {
    throw std::invalid_argument("the state must be float32 or bfloat16");
  }
  return {reinterpret_cast<float*>(master),
          reinterpret_cast<const void*>(grad),
          reinterpret_cast<void*>(exp_avg),
          reinterpret_cast<void*>(exp_avg_sq),
          reinterpret_cast<void*>(weight),
          length,
          to_dtype(grad_dtype),
          to_dtype(weight_dtype),
          to_dtype(state_dtype),
          rule,
          keep_edits,
          counter,
          {c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9]}};
}

inline std::vector<Range> to_ranges(const std::vector<Row>& rows) {
  std::vector<Range> ranges;
  ranges.reserve(rows.size());
  for (const Row& row : rows) ranges.push_back(to_range(row));
  return ranges;
}

}  // namespace zeroimpl
