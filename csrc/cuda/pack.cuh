// A pack is a few neighbouring elements that a thread reads or writes with one instruction.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/platform.cuh"

namespace zeroimpl::cuda {

constexpr unsigned kThreads = 256;  // in every block
constexpr unsigned kWidestPack = 16;  // in bytes

template <class T, unsigned N>
struct alignas(N * sizeof(T)) Pack {
  T at[N];
};

// How many elements `address` lies past the start of a pack.
template <unsigned N, class T>
__device__ unsigned phase(const T* address) {
  return reinterpret_cast<std::uintptr_t>(address) / sizeof(T) % N;
}

// The address must be the start of a pack.
template <unsigned N, class T>
__device__ Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <unsigned N, class T>
__device__ void store(T* to, Pack<T, N> pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

}  // namespace zeroimpl::cuda
