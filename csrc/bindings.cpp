// zeroimpl.kernels._native. It takes addresses rather than tensors, so it needs no torch; the
// Python wrappers vouch for the memory behind them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <tuple>

#include "cpu/kernels.h"

namespace py = pybind11;

namespace zeroimpl {
namespace {

using Address = std::uintptr_t;

// The fields of AdamRange, in order.
using AdamRow = std::tuple<Address, Address, Address, Address, Address, std::size_t, int, int, bool,
                           std::array<float, 10>>;

DType to_dtype(int code) {
  if (code < 0 || code > static_cast<int>(DType::float16)) {
    throw std::invalid_argument("unknown dtype code " + std::to_string(code));
  }
  return static_cast<DType>(code);
}

AdamRange to_range(const AdamRow& row) {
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

std::vector<std::string> bound_vector_paths() {
  std::vector<std::string> names;
  for (const Path* path : supported_paths()) names.emplace_back(path->name);
  return names;
}

void bound_adam(const std::string& path, const std::vector<AdamRow>& rows, std::size_t threads) {
  std::vector<AdamRange> ranges;
  ranges.reserve(rows.size());
  for (const AdamRow& row : rows) ranges.push_back(to_range(row));
  adam(find_path(path), ranges, threads);
}

double bound_squared_norm(const std::string& path, Address data, int dtype, std::size_t length,
                          std::size_t threads) {
  if (length && !data) throw std::invalid_argument("the data has a null address");
  return squared_norm(find_path(path), reinterpret_cast<const void*>(data), to_dtype(dtype), length,
                      threads);
}

}  // namespace
}  // namespace zeroimpl

PYBIND11_MODULE(_native, module) {
  using namespace pybind11::literals;
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("vector_paths", zeroimpl::bound_vector_paths);
  module.def("adam", zeroimpl::bound_adam, "path"_a, "rows"_a, "threads"_a, without_gil);
  module.def("squared_norm", zeroimpl::bound_squared_norm, "path"_a, "data"_a, "dtype"_a,
             "length"_a, "threads"_a, without_gil);
}
