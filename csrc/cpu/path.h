// A vector path is the kernel body compiled for one instruction set.
#pragma once

#include <cstddef>

#include "update.h"
#include "dtype.h"

namespace zeroimpl {

// Where the new values of a Range go: to its own arrays, or to others that overlap none of them.
struct Target {
  void* master;
  void* exp_avg;
  void* exp_avg_sq;
};

// Note [One symbol per path]
// The linker keeps one copy of each inline function, and may pick the one compiled for AVX-512
// for every caller. So a path's file defines its vector type in an unnamed namespace, everything
// it uses is static or a template over that type or a local lambda, and it calls no inline function
// of the standard library. All its code then has internal linkage, and it exports just its Path.
struct Path {
  const char* name;
  void (*update)(const Range& range, const Target& target, std::size_t begin, std::size_t end);
  double (*squared_norm)(const void* data, DType dtype, std::size_t begin, std::size_t end);
};

extern const Path avx512_path;
extern const Path avx2_path;
extern const Path neon_path;
extern const Path scalar_path;

}  // namespace zeroimpl
