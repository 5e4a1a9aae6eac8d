/* The kernels for 64-bit ARM, where every processor has NEON. */
#if defined(__aarch64__)

#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "vectors.h"

INLINE floats load_float16(const uint8_t *from) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void store_float16(uint8_t *to, floats x) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)canonical_floats(x))));
}

INLINE words load_halves(const uint8_t *from) { return (words)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }
INLINE void store_halves(uint8_t *to, words x) { vst1_u8(to, vreinterpret_u8_u16(vmovn_u32((uint32x4_t)x))); }

INLINE unsigned lane_bits(ints mask) { return vaddvq_u32((uint32x4_t)(mask & (ints){1, 2, 4, 8})); }

#define KERNEL_TABLE ringlet_neon_kernels
#include "all_kernels.h"

#endif
