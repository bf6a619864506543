// The element types that kernels read and write. Arithmetic is always in fp32.
#pragma once

#include <cstddef>
#include <cstdint>

namespace zeroimpl {

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

// The numbers are shared with zeroimpl/kernels/tensors.py.
enum class DType : std::uint8_t { float32 = 0, bfloat16 = 1, float16 = 2 };

// Calls `function` with a value of the element type that `dtype` names.
template <class Function>
auto with_element_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::bfloat16:
      return function(BFloat16{});
    case DType::float16:
      return function(Float16{});
    default:
      return function(float{});
  }
}

}  // namespace zeroimpl
