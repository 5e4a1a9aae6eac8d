/* Vector types, and loads and stores for each float type, in the vector extension that GCC and Clang share.
 *
 * The including file defines VECTOR_BYTES first, and afterwards the functions that are only declared here.
 */
#include <string.h>

#include "catalogue.h"

#define INLINE static inline __attribute__((always_inline))
#define LANES (VECTOR_BYTES / 4)

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t longs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t lane_halves __attribute__((vector_size(LANES * 2)));
typedef double lane_doubles __attribute__((vector_size(LANES * 8)));

/* Lane by lane, `yes` where the comparison `mask` holds. `bits` is an integer vector type. */
#define CHOOSE(bits, mask, yes, no) (((bits)(mask) & (bits)(yes)) | (~(bits)(mask) & (bits)(no)))

#define DEFINE_READ_AND_WRITE(type)             \
    INLINE type read_##type(const void *from) { \
        type value;                             \
        memcpy(&value, from, sizeof value);     \
        return value;                           \
    }                                           \
    INLINE void write_##type(void *to, type value) { memcpy(to, &value, sizeof value); }

DEFINE_READ_AND_WRITE(floats)
DEFINE_READ_AND_WRITE(doubles)
DEFINE_READ_AND_WRITE(words)
DEFINE_READ_AND_WRITE(lane_halves)

INLINE floats canonical_floats(floats x) {
    return (floats)CHOOSE(words, x != x, (words){0} + 0x7FC00000u, x);
}

INLINE doubles canonical_doubles(doubles x) {
    return (doubles)CHOOSE(longs, x != x, (longs){0} + 0x7FF8000000000000u, x);
}

/* Leaves the nearest bfloat16 in the upper half of each lane, and noise in the lower. */
INLINE words round_to_bfloat16(floats x) {
    words bits = (words)canonical_floats(x);
    return bits + 0x7FFFu + ((bits >> 16) & 1u);
}

/* Each load_TYPE gives LANES elements as float32, and each store_TYPE takes them. */
INLINE floats load_float16(const uint8_t *from);
INLINE void store_float16(uint8_t *to, floats x);

INLINE floats load_float32(const uint8_t *from) { return read_floats(from); }
INLINE void store_float32(uint8_t *to, floats x) { write_floats(to, canonical_floats(x)); }

INLINE floats load_float64(const uint8_t *from) {
    lane_doubles wide;
    memcpy(&wide, from, sizeof wide);
    return __builtin_convertvector(wide, floats);
}

INLINE void store_float64(uint8_t *to, floats x) {
    lane_doubles wide = __builtin_convertvector(canonical_floats(x), lane_doubles);
    memcpy(to, &wide, sizeof wide);
}

/* The instruction set's own way to widen and narrow 16-bit lanes: compilers do it poorly. */
INLINE words load_halves(const uint8_t *from);
INLINE void store_halves(uint8_t *to, words x);

/* Bit i is set if a comparison holds in lane i. */
INLINE unsigned lane_bits(ints mask);

INLINE floats load_bfloat16(const uint8_t *from) { return (floats)(load_halves(from) << 16); }
INLINE void store_bfloat16(uint8_t *to, floats x) { store_halves(to, round_to_bfloat16(x) >> 16); }

/* Without this, the longer loops of the narrow types keep too few loads in flight to reach memory speed. */
INLINE void fetch_ahead(const uint8_t *from) { __builtin_prefetch((const void *)((uintptr_t)from + 1024)); }

/* Defines a kernel from `name##_step`, which handles `width` elements. The last, partial step runs on padded
 * copies, so a tail has no arithmetic of its own. */
#define STEP(name) \
    INLINE void name##_step(uint8_t *out, const uint8_t *a, const uint8_t *b UNUSED, const double *c UNUSED)

#define STREAM(name, width, out_size, a_size, b_size)                  \
    static void name(KERNEL_PARAMETERS) {                              \
        double c[4];                                                   \
        memcpy(c, coefficients, sizeof c);                             \
        for (; count >= (width); count -= (width)) {                   \
            fetch_ahead(a);                                            \
            if ((b_size) != 0) fetch_ahead(b);                         \
            name##_step(out, a, b, c);                                 \
            out += (width) * (out_size), a += (width) * (a_size);      \
            if ((b_size) != 0) b += (width) * (b_size);                \
        }                                                              \
        if (count) {                                                   \
            uint8_t padded[3][LANES * 8] = {{0}};                      \
            memcpy(padded[1], a, count * (a_size));                    \
            if ((b_size) != 0) memcpy(padded[2], b, count * (b_size)); \
            name##_step(padded[0], padded[1], padded[2], c);           \
            memcpy(out, padded[0], count * (out_size));                \
        }                                                              \
    }
