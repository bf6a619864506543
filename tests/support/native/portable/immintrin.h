// Stands in for the compiler's header, so that avx512.cpp runs unchanged on any processor.
// SIMDe supplies the intrinsics. Its older releases lack five conversions, which are written here
// lane by lane.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#define __mmask16 simde__mmask16

template <class Result, class To, class From, class Vector>
static Result convert_lanes(Vector vector) {
  constexpr std::size_t lanes = sizeof(Vector) / sizeof(From);
  static_assert(lanes * sizeof(To) == sizeof(Result));
  From from[lanes];
  To to[lanes];
  Result result;
  std::memcpy(from, &vector, sizeof from);
  for (std::size_t lane = 0; lane < lanes; ++lane) to[lane] = static_cast<To>(from[lane]);
  std::memcpy(&result, to, sizeof to);
  return result;
}

template <int rounding>
static simde__m256i convert_to_float16(simde__m512 vector) {
  static_assert(rounding == SIMDE_MM_FROUND_TO_NEAREST_INT, "a cast rounds to nearest");
  return convert_lanes<simde__m256i, _Float16, float>(vector);
}

#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_pd
#undef _mm512_cvtps_ph
#define _mm512_cvtepi32_epi16(v) convert_lanes<simde__m256i, std::uint16_t, std::uint32_t>(v)
#define _mm512_cvtepu16_epi32(v) convert_lanes<simde__m512i, std::uint32_t, std::uint16_t>(v)
#define _mm512_cvtph_ps(v) convert_lanes<simde__m512, float, _Float16>(v)
#define _mm512_cvtps_pd(v) convert_lanes<simde__m512d, double, float>(v)
#define _mm512_cvtps_ph(v, rounding) convert_to_float16<rounding>(v)
