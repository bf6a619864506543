// zeroimpl.kernels._native. It takes addresses rather than tensors, so it needs no torch; the
// Python wrappers check the memory behind them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "arguments.h"
#include "cpu/copy.h"
#include "cpu/kernels.h"

namespace py = pybind11;

namespace zeroimpl {
namespace {

std::vector<std::string> bound_vector_paths() {
  std::vector<std::string> names;
  for (const Path* path : supported_paths()) names.emplace_back(path->name);
  return names;
}

void bound_update(const std::string& path, const std::vector<Row>& rows, std::size_t threads,
                  const std::vector<std::array<Address, 3>>& into) {
  std::vector<Target> targets;
  for (const auto& [master, exp_avg, exp_avg_sq] : into) {
    targets.push_back({reinterpret_cast<void*>(master), reinterpret_cast<void*>(exp_avg),
                       reinterpret_cast<void*>(exp_avg_sq)});
  }
  update(find_path(path), to_ranges(rows), threads, targets);
}

double bound_squared_norm(const std::string& path, Address data, int dtype, std::size_t length,
                          std::size_t threads) {
  if (length && !data) throw std::invalid_argument("the data has a null address");
  return squared_norm(find_path(path), reinterpret_cast<const void*>(data), to_dtype(dtype), length,
                      threads);
}

void bound_copy_past_cache(const py::buffer& target, Address source, std::size_t threads) {
  const py::buffer_info bytes = target.request(/*writable=*/true);
  if (bytes.ndim != 1 || bytes.strides[0] != 1) throw std::invalid_argument("expected plain bytes");
  if (bytes.size && !source) throw std::invalid_argument("the source has a null address");
  const py::gil_scoped_release without_gil;
  copy_past_cache(static_cast<char*>(bytes.ptr), reinterpret_cast<const char*>(source), bytes.size,
                  threads);
}

}  // namespace
}  // namespace zeroimpl

PYBIND11_MODULE(_native, module) {
  using namespace pybind11::literals;
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("vector_paths", zeroimpl::bound_vector_paths);
  module.def("update", zeroimpl::bound_update, "path"_a, "rows"_a, "threads"_a,
             "into"_a = py::tuple(), without_gil);
  module.def("squared_norm", zeroimpl::bound_squared_norm, "path"_a, "data"_a, "dtype"_a,
             "length"_a, "threads"_a, without_gil);
  module.def("copy_past_cache", zeroimpl::bound_copy_past_cache, "target"_a, "source"_a,
             "threads"_a);
}
