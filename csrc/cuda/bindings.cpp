// zeroimpl.kernels._cuda. Like _native it takes addresses, and also a device and a stream's handle.
// CUDA's runtime is linked in statically, and looks for the driver only at the first call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "arguments.h"
#include "cuda/kernels.h"

namespace py = pybind11;

namespace zeroimpl {
namespace {

void bound_update(const std::vector<Row>& rows, int device, Address stream) {
  cuda::update(to_ranges(rows), device, reinterpret_cast<void*>(stream));
}

void bound_squared_norm(Address data, int dtype, std::size_t length, Address scratch, Address total,
                        int device, Address stream) {
  if ((length && !data) || !scratch || !total) {
    throw std::invalid_argument("the norm has a null address");
  }
  cuda::squared_norm(reinterpret_cast<const void*>(data), to_dtype(dtype), length,
                     reinterpret_cast<double*>(scratch), reinterpret_cast<double*>(total), device,
                     reinterpret_cast<void*>(stream));
}

}  // namespace
}  // namespace zeroimpl

PYBIND11_MODULE(_cuda, module) {
  using namespace pybind11::literals;
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.attr("NORM_SCRATCH") = zeroimpl::cuda::kNormBlocks;
  module.def("check_device", zeroimpl::cuda::check_device, "device"_a, without_gil);
  module.def("update", zeroimpl::bound_update, "rows"_a, "device"_a, "stream"_a, without_gil);
  module.def("squared_norm", zeroimpl::bound_squared_norm, "data"_a, "dtype"_a, "length"_a,
             "scratch"_a, "total"_a, "device"_a, "stream"_a, without_gil);
}
