// A copy that bypasses the cache, for bytes that will not be read again soon.
//
// An ordinary store first reads its cache line, so a copy moves each byte three times. A streaming
// store does not. memcpy uses those only for tens of megabytes at once, and a snapshot is made of
// many smaller pieces.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cpu/threads.h"

namespace zeroimpl {

inline void stream_bytes(char* target, const char* source, std::size_t length) {
  std::size_t done = 0;
#ifdef __SSE2__  // Arm's cores switch to streaming by themselves when whole lines are written.
  constexpr std::size_t line = 64;
  done = std::min(length, -reinterpret_cast<std::uintptr_t>(target) % line);
  std::memcpy(target, source, done);
  for (; length - done >= line; done += line) {
    const auto* from = reinterpret_cast<const __m128i*>(source + done);
    auto* to = reinterpret_cast<__m128i*>(target + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
  _mm_sfence();  // Without this, another thread might not see the streaming stores.
#endif
  std::memcpy(target + done, source + done, length - done);
}

inline void copy_past_cache(char* target, const char* source, std::size_t length,
                            std::size_t threads) {
  constexpr std::size_t block = std::size_t{2} << 20;
  const std::size_t blocks = (length + block - 1) / block;
  parallel_for(blocks, std::min(threads, length / block), [=](std::size_t index) {
    const std::size_t start = index * block;
    stream_bytes(target + start, source + start, std::min(block, length - start));
  });
}

}  // namespace zeroimpl
