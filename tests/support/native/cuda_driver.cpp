// Runs the CUDA kernels over the grid of emulated/cuda/platform.cuh.
//
//   driver        answers requests on stdin until it closes; cuda_emulation.py is the other end
//   driver far    works beyond element 2^32, and prints what it finds there
#include <sys/mman.h>

#include <cstdio>
#include <deque>

#include "cuda/kernels.cu"

using namespace zeroimpl;

namespace {

template <class T>
T receive() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) throw std::runtime_error("a short request");
  return value;
}

std::uint64_t number() { return receive<std::uint64_t>(); }

// A copy of the caller's array, as badly aligned. It ends where its allocation does, so that the
// sanitizer sees an overrun, and the bytes before it are checked.
class Array {
 public:
  Array() : offset_(number()), size_(number()), bytes_(offset_ + size_, kUntouched) {
    if (size_ && std::fread(data<char>(), size_, 1, stdin) != 1) {
      throw std::runtime_error("a short array");
    }
  }

  template <class T>
  T* data() {
    return size_ ? reinterpret_cast<T*>(bytes_.data() + offset_) : nullptr;
  }

  void send() {
    for (std::size_t i = 0; i < offset_; ++i) {
      if (bytes_[i] != kUntouched) throw std::runtime_error("a write before an array");
    }
    if (size_) std::fwrite(data<char>(), size_, 1, stdout);
  }

 private:
  static constexpr char kUntouched = 0x5A;
  std::size_t offset_, size_;
  std::vector<char> bytes_;
};

void serve_update(int device, void* stream) {
  std::deque<Array> arrays;
  const auto floats = [&] { return arrays.emplace_back().data<float>(); };
  const auto elements = [&] { return arrays.emplace_back().data<void>(); };
  std::vector<Range> ranges(number());
  for (Range& range : ranges) {
    range = {floats(), elements(), elements(), elements(), elements(), number(),
             DType(number()), DType(number()), DType(number()), Rule(number()), number() != 0,
             std::uint32_t(number()), receive<Coefficients>()};
  }
  cuda::update(ranges, device, stream);
  for (Array& array : arrays) array.send();
}

void serve_squared_norm(int device, void* stream) {
  Array array;
  const auto dtype = DType(number());
  std::vector<double> scratch(cuda::kNormBlocks, NAN);
  double total = NAN;
  cuda::squared_norm(array.data<void>(), dtype, number(), scratch.data(), &total, device, stream);
  std::fwrite(&total, sizeof total, 1, stdout);
}

// Zeros that take no memory until they are written.
float* sparse_floats(std::size_t length) {
  void* memory = mmap(nullptr, length * sizeof(float), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::runtime_error("no address space");
  return static_cast<float*>(memory);
}

// Only the block that has the last element runs.
void work_far_away() {
  constexpr std::size_t length = (std::size_t{1} << 32) + 7, last = length - 1;
  float* grad = sparse_floats(length);
  grad[last - 4] = 3.0f;
  grad[last] = 4.0f;
  const Coefficients sum_gradients{1, 0, 1, 1, 1, 1, 1, 1, 1, 0};
  float* exp_avg = sparse_floats(length);
  const Range range{sparse_floats(length), grad, exp_avg, sparse_floats(length), nullptr, length,
                    DType::float32, DType::float32, DType::float32, Rule::adam, false, 0,
                    sum_gradients};
  emulator::runs_block = [] { return blockIdx.x == last / cuda::kUpdateBlock; };
  cuda::update({range}, 0, nullptr);

  std::vector<double> scratch(cuda::kNormBlocks);
  double total;
  emulator::runs_block = [] { return blockIdx.x == last / cuda::kNormRound<float> % gridDim.x; };
  cuda::squared_norm(grad, DType::float32, length, scratch.data(), &total, 0, nullptr);
  std::printf("%g %g %g\n", exp_avg[last - 4], exp_avg[last], total);
}

}  // namespace

int main(int argc, char**) {
  if (argc > 1) return work_far_away(), 0;
  for (std::uint64_t head[3]; std::fread(head, sizeof head, 1, stdin) == 1;) {
    const auto [is_update, device, stream] = head;
    emulator::device = -1;
    emulator::launches = 0;
    (is_update ? serve_update : serve_squared_norm)(device, reinterpret_cast<void*>(stream));
    const std::uint64_t seen[] = {emulator::launches, std::uint64_t(emulator::device),
                                  reinterpret_cast<std::uint64_t>(emulator::stream)};
    std::fwrite(seen, sizeof seen, 1, stdout);
    std::fflush(stdout);
  }
}
