// The path for x86-64 with AVX-512F and BW. AVX512-BF16 goes unused: it flushes subnormals.

// GCC 12 warns of the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/body.h"

namespace zeroimpl {
namespace {

__m256i load_halves(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

void store_halves(void* to, __m256i halves) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), halves);
}

__m256i upper_halves(__m512 values) {
  return _mm512_cvtepi32_epi16(_mm512_srli_epi32(_mm512_castps_si512(values), 16));
}

struct Avx512 {
  static constexpr std::size_t lanes = 16;
  __m512 raw;

  Avx512(__m512 values) : raw(values) {}
  explicit Avx512(float value) : raw(_mm512_set1_ps(value)) {}

  static Avx512 load(const float* from) { return _mm512_loadu_ps(from); }
  static Avx512 load(const BFloat16* from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(from)), 16));
  }
  static Avx512 load(const Float16* from) { return _mm512_cvtph_ps(load_halves(from)); }

  void store(float* to) const { _mm512_storeu_ps(to, raw); }
  void store(Float16* to) const {
    store_halves(to, _mm512_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT));
  }
  static void store_upper(BFloat16* to, Avx512 a, Avx512 b) {
    store_halves(to, upper_halves(a.raw));
    store_halves(to + lanes, upper_halves(b.raw));
  }

  friend Avx512 operator+(Avx512 a, Avx512 b) { return _mm512_add_ps(a.raw, b.raw); }
  friend Avx512 operator-(Avx512 a, Avx512 b) { return _mm512_sub_ps(a.raw, b.raw); }
  friend Avx512 operator*(Avx512 a, Avx512 b) { return _mm512_mul_ps(a.raw, b.raw); }
  friend Avx512 operator/(Avx512 a, Avx512 b) { return _mm512_div_ps(a.raw, b.raw); }
  friend Avx512 sqrt(Avx512 a) { return _mm512_sqrt_ps(a.raw); }
  friend bool has_nan(Avx512 a) { return _mm512_cmp_ps_mask(a.raw, a.raw, _CMP_UNORD_Q); }
  friend Avx512 if_equal(Avx512 a, Avx512 b, Avx512 then, Avx512 other) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_EQ_OQ), other.raw, then.raw);
  }
  friend Avx512 if_less(Avx512 a, Avx512 b, Avx512 then, Avx512 other) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_LT_OQ), other.raw, then.raw);
  }

  struct Sums {
    __m512d low = _mm512_setzero_pd();
    __m512d high = _mm512_setzero_pd();

    void add_squares(Avx512 values) {
      const __m256d upper_half = _mm512_extractf64x4_pd(_mm512_castps_pd(values.raw), 1);
      const __m512d first = _mm512_cvtps_pd(_mm512_castps512_ps256(values.raw));
      const __m512d second = _mm512_cvtps_pd(_mm256_castpd_ps(upper_half));
      low = _mm512_fmadd_pd(first, first, low);
      high = _mm512_fmadd_pd(second, second, high);
    }
    void store(double* to) const {
      _mm512_storeu_pd(to, low);
      _mm512_storeu_pd(to + lanes / 2, high);
    }
  };
};

}  // namespace

constexpr Path avx512_path = make_path<Avx512>("avx512");

}  // namespace zeroimpl
