// The path for x86-64 with AVX2, FMA and F16C.
#include <immintrin.h>

#include "cpu/body.h"

namespace zeroimpl {
namespace {

__m128i load_halves(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
void store_halves(void* to, __m128i halves) { _mm_storeu_si128(static_cast<__m128i*>(to), halves); }

// One byte shuffle puts each value in the upper half of its lane; an index of -1 gives a zero.
__m256 from_bfloat16(__m128i halves) {
  const __m256i indices =
      _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,   //
                        -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), indices));
}

struct Avx2 {
  static constexpr std::size_t lanes = 8;
  __m256 raw;

  Avx2(__m256 values) : raw(values) {}
  explicit Avx2(float value) : raw(_mm256_set1_ps(value)) {}

  static Avx2 load(const float* from) { return _mm256_loadu_ps(from); }
  static Avx2 load(const BFloat16* from) {
    return from_bfloat16(load_halves(from));
  }
  static Avx2 load(const Float16* from) { return _mm256_cvtph_ps(load_halves(from)); }

  void store(float* to) const { _mm256_storeu_ps(to, raw); }
  void store(Float16* to) const {
    store_halves(to, _mm256_cvtps_ph(raw, _MM_FROUND_TO_NEAREST_INT));
  }
  // Packing works within each half of a register, so the middle two quarters then change places.
  static void store_upper(BFloat16* to, Avx2 a, Avx2 b) {
    const __m256i packed = _mm256_packus_epi32(_mm256_srli_epi32(_mm256_castps_si256(a.raw), 16),
                                               _mm256_srli_epi32(_mm256_castps_si256(b.raw), 16));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0xD8));
  }

  friend Avx2 operator+(Avx2 a, Avx2 b) { return _mm256_add_ps(a.raw, b.raw); }
  friend Avx2 operator-(Avx2 a, Avx2 b) { return _mm256_sub_ps(a.raw, b.raw); }
  friend Avx2 operator*(Avx2 a, Avx2 b) { return _mm256_mul_ps(a.raw, b.raw); }
  friend Avx2 operator/(Avx2 a, Avx2 b) { return _mm256_div_ps(a.raw, b.raw); }
  friend Avx2 sqrt(Avx2 a) { return _mm256_sqrt_ps(a.raw); }
  friend bool has_nan(Avx2 a) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a.raw, a.raw, _CMP_UNORD_Q));
  }
  friend Avx2 if_equal(Avx2 a, Avx2 b, Avx2 then, Avx2 other) {
    return _mm256_blendv_ps(other.raw, then.raw, _mm256_cmp_ps(a.raw, b.raw, _CMP_EQ_OQ));
  }
  friend Avx2 if_less(Avx2 a, Avx2 b, Avx2 then, Avx2 other) {
    return _mm256_blendv_ps(other.raw, then.raw, _mm256_cmp_ps(a.raw, b.raw, _CMP_LT_OQ));
  }

  struct Sums {
    __m256d low = _mm256_setzero_pd();
    __m256d high = _mm256_setzero_pd();

    void add_squares(Avx2 values) {
      const __m256d first = _mm256_cvtps_pd(_mm256_castps256_ps128(values.raw));
      const __m256d second = _mm256_cvtps_pd(_mm256_extractf128_ps(values.raw, 1));
      low = _mm256_fmadd_pd(first, first, low);
      high = _mm256_fmadd_pd(second, second, high);
    }
    void store(double* to) const {
      _mm256_storeu_pd(to, low);
      _mm256_storeu_pd(to + lanes / 2, high);
    }
  };
};

}  // namespace

constexpr Path avx2_path = make_path<Avx2>("avx2");

}  // namespace zeroimpl
