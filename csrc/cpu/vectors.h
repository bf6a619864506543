// How the loops walk over arrays, for any vector type. See Note [One symbol per path].
//
// A vector type V holds V::lanes floats and provides:
//   V(float), + - * /, sqrt(v)
//   V::load(from)                 for float, BFloat16 and Float16, at any alignment
//   v.store(to)                   for float, and for Float16, which rounds to nearest, ties to even
//   V::store_upper(to, a, b)      the upper halves of the lanes of a and then of b, as BFloat16
//   if_equal(a, b, then, other)   lane by lane, as is if_less
//   has_nan(v)                    whether any lane is a NaN
//   V::Sums                       V::lanes doubles, with add_squares(v) and store(to)
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "dtype.h"

namespace zeroimpl {

// The elements [index, index + V::lanes) of any array.
template <class V>
struct WholeVector {
  std::size_t index;

  template <class T>
  V load(const T* array) const {
    return V::load(array + index);
  }

  template <class T>
  void store(T* array, V value) const {
    value.store(array + index);
  }

  // Asks for memory that the loop will soon reach. A prefetch beyond an array's end is harmless.
  template <class T>
  void prefetch(const T* array) const {
    constexpr std::size_t kAhead = 384;
    const auto address = reinterpret_cast<std::uintptr_t>(array) + (index + kAhead) * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }
};

// Fewer elements than a vector holds. They pass through a zero-padded copy, so that the end of a
// range runs the same instructions as the rest and touches no memory beyond it.
template <class V>
struct PartialVector {
  std::size_t index;
  std::size_t count;

  template <class T>
  V load(const T* array) const {
    T padded[V::lanes] = {};
    std::memcpy(padded, array + index, count * sizeof(T));
    return V::load(padded);
  }

  template <class T>
  void store(T* array, V value) const {
    T padded[V::lanes];
    value.store(padded);
    std::memcpy(array + index, padded, count * sizeof(T));
  }

  void prefetch(const void*) const {}
};

// Calls `visit` with a WholeVector or a PartialVector for each stretch of [begin, end), in order.
template <class V, class Visit>
inline void for_each_vector(std::size_t begin, std::size_t end, const Visit& visit) {
  std::size_t index = begin;
#pragma GCC unroll 1  // or each loop over a strip is unrolled in full
  for (; index + V::lanes <= end; index += V::lanes) visit(WholeVector<V>{index});
  if (index < end) visit(PartialVector<V>{index, end - index});
}

// Two vectors, which fill one register once they have 16 bits a lane.
template <class V>
struct Pair {
  static constexpr std::size_t lanes = 2 * V::lanes;
  V low, high;

  static Pair load(const float* from) { return {V::load(from), V::load(from + V::lanes)}; }

  void store(BFloat16* to) const { V::store_upper(to, low, high); }
  template <class T>
  void store(T* to) const {
    low.store(to);
    high.store(to + V::lanes);
  }
};

// The same register as integers, which the compiler's own operators work on.
template <class V>
struct Integers {
  typedef std::uint32_t Bits __attribute__((vector_size(sizeof(V))));
  typedef std::uint16_t Halves __attribute__((vector_size(sizeof(V))));
};

}  // namespace zeroimpl
