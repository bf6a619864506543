// The path for AArch64. It needs only ARMv8.0, which every such processor has.
#include <arm_neon.h>

#include "cpu/body.h"

namespace zeroimpl {
namespace {

struct Neon {
  static constexpr std::size_t lanes = 4;
  float32x4_t raw;

  Neon(float32x4_t values) : raw(values) {}
  explicit Neon(float value) : raw(vdupq_n_f32(value)) {}

  static Neon load(const float* from) { return vld1q_f32(from); }
  static Neon load(const BFloat16* from) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
  }
  static Neon load(const Float16* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
  }

  void store(float* to) const { vst1q_f32(to, raw); }
  void store(Float16* to) const { vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(raw))); }
  static void store_upper(BFloat16* to, Neon a, Neon b) {
    const uint16x4_t low = vshrn_n_u32(vreinterpretq_u32_f32(a.raw), 16);
    vst1q_u16(&to->bits, vshrn_high_n_u32(low, vreinterpretq_u32_f32(b.raw), 16));
  }

  friend Neon operator+(Neon a, Neon b) { return vaddq_f32(a.raw, b.raw); }
  friend Neon operator-(Neon a, Neon b) { return vsubq_f32(a.raw, b.raw); }
  friend Neon operator*(Neon a, Neon b) { return vmulq_f32(a.raw, b.raw); }
  friend Neon operator/(Neon a, Neon b) { return vdivq_f32(a.raw, b.raw); }
  friend Neon sqrt(Neon a) { return vsqrtq_f32(a.raw); }
  friend bool has_nan(Neon a) { return !vminvq_u32(vceqq_f32(a.raw, a.raw)); }
  friend Neon if_equal(Neon a, Neon b, Neon then, Neon other) {
    return vbslq_f32(vceqq_f32(a.raw, b.raw), then.raw, other.raw);
  }
  friend Neon if_less(Neon a, Neon b, Neon then, Neon other) {
    return vbslq_f32(vcltq_f32(a.raw, b.raw), then.raw, other.raw);
  }

  struct Sums {
    float64x2_t low = vdupq_n_f64(0.0);
    float64x2_t high = vdupq_n_f64(0.0);

    void add_squares(Neon values) {
      const float64x2_t first = vcvt_f64_f32(vget_low_f32(values.raw));
      const float64x2_t second = vcvt_high_f64_f32(values.raw);
      low = vfmaq_f64(low, first, first);
      high = vfmaq_f64(high, second, second);
    }
    void store(double* to) const {
      vst1q_f64(to, low);
      vst1q_f64(to + lanes / 2, high);
    }
  };
};

}  // namespace

constexpr Path neon_path = make_path<Neon>("neon");

}  // namespace zeroimpl
