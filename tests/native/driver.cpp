// Serves kernel calls over a pipe, so that Python can test a build that it cannot import.
//
//   driver         prints the paths that the processor supports
//   driver PATH    answers requests on stdin until it closes; emulation.py is the other end
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "cpu/kernels.h"

using namespace zeroimpl;

namespace {

struct Request {
  std::uint64_t is_adam, threads, length, grad_dtype, weight_dtype, has_weight, keep_edits;
  AdamCoefficients coefficients;
};

using Bytes = std::vector<char>;

Bytes receive(std::size_t length, DType dtype) {
  Bytes bytes(length * with_element_type(dtype, [](auto element) { return sizeof element; }));
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) {
    throw std::runtime_error("the request ends early");
  }
  return bytes;
}

float* floats(Bytes& bytes) { return reinterpret_cast<float*>(bytes.data()); }

void serve_adam(const Path& path, const Request& request) {
  const auto grad_dtype = static_cast<DType>(request.grad_dtype);
  const auto weight_dtype = static_cast<DType>(request.weight_dtype);
  Bytes grad = receive(request.length, grad_dtype);
  Bytes master = receive(request.length, DType::float32);
  Bytes exp_avg = receive(request.length, DType::float32);
  Bytes exp_avg_sq = receive(request.length, DType::float32);
  Bytes weight = receive(request.has_weight ? request.length : 0, weight_dtype);
  adam(path,
       {{floats(master), grad.data(), floats(exp_avg), floats(exp_avg_sq),
         request.has_weight ? weight.data() : nullptr, request.length, grad_dtype, weight_dtype,
         request.keep_edits != 0, request.coefficients}},
       request.threads);
  for (const Bytes* bytes : {&master, &exp_avg, &exp_avg_sq, &weight}) {
    std::fwrite(bytes->data(), 1, bytes->size(), stdout);
  }
}

void serve_squared_norm(const Path& path, const Request& request) {
  const auto dtype = static_cast<DType>(request.grad_dtype);
  const Bytes data = receive(request.length, dtype);
  const double total = squared_norm(path, data.data(), dtype, request.length, request.threads);
  std::fwrite(&total, sizeof total, 1, stdout);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    for (const Path* path : supported_paths()) std::puts(path->name);
    return 0;
  }
  const Path& path = find_path(argv[1]);
  for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1;) {
    (request.is_adam ? serve_adam : serve_squared_norm)(path, request);
    std::fflush(stdout);
  }
}
