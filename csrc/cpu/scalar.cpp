// The portable path: a vector of one float. Its conversions are the reference for the other paths.
#include <math.h>

#include <cstdint>
#include <cstring>

#include "cpu/body.h"

namespace zeroimpl {
namespace {

std::uint32_t to_bits(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

float from_bits(std::uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Drops the low `count` bits. Adding just under a half, plus the lowest bit that stays, rounds to
// nearest with ties to even; a carry out of the mantissa correctly raises the exponent.
std::uint32_t round_off(std::uint32_t bits, int count) {
  const std::uint32_t just_under_half = (1u << (count - 1)) - 1;
  return (bits + just_under_half + ((bits >> count) & 1)) >> count;
}

// fp16 has 13 fewer mantissa bits than fp32, and an exponent bias of 15 instead of 127.
constexpr int kExtraMantissaBits = 13;
constexpr std::uint32_t kExtraBias = (127 - 15) << 23;

std::uint32_t float16_magnitude(float magnitude) {
  if (magnitude != magnitude) return 0x7E00;
  if (magnitude >= 0x1p16f) return 0x7C00;
  if (magnitude >= 0x1p-14f) return round_off(to_bits(magnitude) - kExtraBias, kExtraMantissaBits);
  // Subnormals are multiples of 2^-24, as are the floats just above 0.5: the addition rounds.
  return to_bits(magnitude + 0.5f) - to_bits(0.5f);
}

Float16 to_float16(float value) {
  const std::uint32_t sign = (to_bits(value) >> 16) & 0x8000;
  return {static_cast<std::uint16_t>(sign | float16_magnitude(fabsf(value)))};
}

float from_float16(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000u) << 16;
  const std::uint32_t magnitude = value.bits & 0x7FFFu;
  if (magnitude < 0x0400) return from_bits(sign | to_bits(magnitude * 0x1p-24f));
  if (magnitude >= 0x7C00) return from_bits(sign | 0x7F800000 | magnitude << kExtraMantissaBits);
  return from_bits(sign | ((magnitude << kExtraMantissaBits) + kExtraBias));
}

struct Scalar {
  static constexpr std::size_t lanes = 1;
  float raw;

  Scalar(float value) : raw(value) {}

  static Scalar load(const float* from) { return *from; }
  static Scalar load(const BFloat16* from) { return from_bits(std::uint32_t{from->bits} << 16); }
  static Scalar load(const Float16* from) { return from_float16(*from); }

  void store(float* to) const { *to = raw; }
  void store(Float16* to) const { *to = to_float16(raw); }
  static void store_upper(BFloat16* to, Scalar a, Scalar b) {
    to[0].bits = to_bits(a.raw) >> 16;
    to[1].bits = to_bits(b.raw) >> 16;
  }

  friend Scalar operator+(Scalar a, Scalar b) { return a.raw + b.raw; }
  friend Scalar operator-(Scalar a, Scalar b) { return a.raw - b.raw; }
  friend Scalar operator*(Scalar a, Scalar b) { return a.raw * b.raw; }
  friend Scalar operator/(Scalar a, Scalar b) { return a.raw / b.raw; }
  friend Scalar sqrt(Scalar a) { return sqrtf(a.raw); }
  friend bool has_nan(Scalar a) { return a.raw != a.raw; }
  friend Scalar if_equal(Scalar a, Scalar b, Scalar then, Scalar other) {
    return a.raw == b.raw ? then : other;
  }
  friend Scalar if_less(Scalar a, Scalar b, Scalar then, Scalar other) {
    return a.raw < b.raw ? then : other;
  }

  struct Sums {
    double sum = 0.0;

    void add_squares(Scalar value) { sum += double{value.raw} * double{value.raw}; }
    void store(double* to) const { *to = sum; }
  };
};

}  // namespace

constexpr Path scalar_path = make_path<Scalar>("scalar");

}  // namespace zeroimpl
