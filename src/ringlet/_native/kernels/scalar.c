/* The kernels in portable C, with no intrinsics. The compiler maps the vectors to whatever its target has. */
#define VECTOR_BYTES 16
#include "vectors.h"

INLINE words load_halves(const uint8_t *from) {
    return __builtin_convertvector(read_lane_halves(from), words);
}
INLINE void store_halves(uint8_t *to, words x) {
    write_lane_halves(to, __builtin_convertvector(x, lane_halves));
}

INLINE floats load_float16(const uint8_t *from) {
    words half = load_halves(from), magnitude = half & 0x7FFFu;
    words subnormal = (words)(__builtin_convertvector((ints)magnitude, floats) * 0x1p-24f);
    words normal = (magnitude << 13) + ((127u - 15u) << 23);
    words finite = CHOOSE(words, magnitude < 0x400u, subnormal, normal);
    return (floats)((half & 0x8000u) << 16 |
                    CHOOSE(words, magnitude < 0x7C00u, finite, normal | 0x7F800000u));
}

INLINE void store_float16(uint8_t *to, floats x) {
    words bits = (words)canonical_floats(x), magnitude = bits & 0x7FFFFFFFu;
    /* Floats just above 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds. */
    words subnormal = (words)((floats)magnitude + 0.5f) - 0x3F000000u;
    words normal = (magnitude - ((127u - 15u) << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
    words finite = CHOOSE(words, magnitude < 0x38800000u, subnormal, normal);
    words special = 0x7C00u | ((words)(x != x) & 0x200u);
    store_halves(to, ((bits >> 16) & 0x8000u) | CHOOSE(words, magnitude < 0x47800000u, finite, special));
}

INLINE unsigned lane_bits(ints mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

#define KERNEL_TABLE ringlet_scalar_kernels
#include "all_kernels.h"
