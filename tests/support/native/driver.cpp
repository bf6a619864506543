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
  std::uint64_t is_update, threads, length, grad_dtype, weight_dtype, state_dtype, rule, keep_edits;
  std::uint64_t counter, has_master, has_exp_avg, has_exp_avg_sq, has_weight;
  Coefficients coefficients;
};

using Bytes = std::vector<char>;

Bytes receive(std::size_t length, DType dtype) {
  Bytes bytes(length * with_element_type(dtype, [](auto element) { return sizeof element; }));
  if (std::fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) {
    throw std::runtime_error("the request ends early");
  }
  return bytes;
}

float* floats(Bytes& bytes) {
  return bytes.empty() ? nullptr : reinterpret_cast<float*>(bytes.data());
}

void serve_update(const Path& path, const Request& request) {
  const auto grad_dtype = static_cast<DType>(request.grad_dtype);
  const auto weight_dtype = static_cast<DType>(request.weight_dtype);
  const auto state_dtype = static_cast<DType>(request.state_dtype);
  Bytes grad = receive(request.length, grad_dtype);
  Bytes master = receive(request.has_master ? request.length : 0, DType::float32);
  Bytes exp_avg = receive(request.has_exp_avg ? request.length : 0, state_dtype);
  Bytes exp_avg_sq = receive(request.has_exp_avg_sq ? request.length : 0, state_dtype);
  Bytes weight = receive(request.has_weight ? request.length : 0, weight_dtype);
  update(path,
         {{floats(master), grad.data(), exp_avg.data(), exp_avg_sq.data(),
           request.has_weight ? weight.data() : nullptr, request.length, grad_dtype, weight_dtype,
           state_dtype, static_cast<Rule>(request.rule), request.keep_edits != 0,
           static_cast<std::uint32_t>(request.counter), request.coefficients}},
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
    (request.is_update ? serve_update : serve_squared_norm)(path, request);
    std::fflush(stdout);
  }
}
