/* The small forms of float32 values: bf16, fp16, and block-wise int8 and int4. packing.py describes them.
 *
 * The work goes block by block through local arrays, which stay in cache and which the compiler vectorises.
 */
#include <float.h>
#include <math.h>

#define INFINITY_BITS 0x7F800000

INLINE int32_t magnitude_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & 0x7FFFFFFF;
}

/* Magnitudes order as their bits do, with NaN above infinity. */
INLINE int32_t largest_magnitude(const float *values, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = magnitude_of(values[i]) > largest ? magnitude_of(values[i]) : largest;
    return largest;
}

INLINE float scale_for(int32_t magnitude, float levels) {
    float largest;
    memcpy(&largest, &magnitude, sizeof largest);
    /* The upper limit keeps the top code from decoding to infinity. */
    float scale = (largest < 0x1.FFFFF0p127f ? largest : 0x1.FFFFF0p127f) / levels;
    return scale > FLT_MIN ? scale : FLT_MIN;
}

/* Floats near 1.5 * 2^23 are 1 apart, so the addition rounds to nearest even and leaves the code in the low
 * byte. */
INLINE uint8_t quantize(float value, float scale) { return (uint8_t)magnitude_of(value / scale + 0x1.8p23f); }

/* `top` is the largest code: 127 or 7. */
static void encode_special_block(uint8_t *to, const float *values, size_t count, int top) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        if (isfinite(values[i]) && magnitude_of(values[i]) > largest) largest = magnitude_of(values[i]);
    float scale = scale_for(largest, top - 1), marked = -scale;
    memcpy(to, &marked, 4);
    for (size_t i = 0; i < count; i++) {
        float x = values[i];
        to[4 + i] = isfinite(x) ? quantize(x, scale) : (uint8_t)(isnan(x) ? -top - 1 : x > 0 ? top : -top);
    }
}

INLINE void encode_codes(uint8_t *restrict to, const float *restrict values, size_t count, int top) {
    int32_t largest = largest_magnitude(values, count);
    if (largest >= INFINITY_BITS) {
        encode_special_block(to, values, count, top);
        return;
    }
    float scale = scale_for(largest, top);
    memcpy(to, &scale, 4);
    for (size_t i = 0; i < count; i++) to[4 + i] = quantize(values[i], scale);
}

INLINE void decode_codes(float *restrict values, const uint8_t *restrict from, size_t count, int top) {
    const int8_t *codes = (const int8_t *)from + 4;
    float scale;
    memcpy(&scale, from, 4);
    for (size_t i = 0; i < count; i++) values[i] = codes[i] * fabsf(scale);
    if (!signbit(scale)) return;
    for (size_t i = 0; i < count; i++)
        if (codes[i] <= -top || codes[i] == top) values[i] = codes[i] < -top ? NAN : codes[i] * INFINITY;
}

#define encode_int8(to, values, count) encode_codes(to, values, count, 127)
#define decode_int8(values, from, count) decode_codes(values, from, count, 127)

INLINE void encode_int4(uint8_t *restrict to, const float *restrict values, size_t count) {
    uint8_t wide[4 + BLOCK + 1];
    encode_codes(wide, values, count, 7);
    wide[4 + count] = 0;
    memcpy(to, wide, 4);
    for (size_t i = 0; i < (count + 1) / 2; i++) to[4 + i] = (wide[4 + 2 * i] & 15) | wide[5 + 2 * i] << 4;
}

INLINE void decode_int4(float *restrict values, const uint8_t *restrict from, size_t count) {
    uint8_t wide[4 + BLOCK];
    memcpy(wide, from, 4);
    for (size_t i = 0; i < (count + 1) / 2; i++) {
        wide[4 + 2 * i] = ((from[4 + i] & 15) ^ 8) - 8;
        wide[5 + 2 * i] = ((from[4 + i] >> 4) ^ 8) - 8;
    }
    decode_codes(values, wide, count, 7);
}

static const double no_coefficients[4];
#define CONVERT(kernel, to, from, count) \
    kernel((uint8_t *)(to), (const uint8_t *)(from), NULL, NULL, count, no_coefficients)

#define encode_bf16(to, values, count) CONVERT(from_float32_bfloat16, to, values, count)
#define decode_bf16(values, from, count) CONVERT(to_float32_bfloat16, values, from, count)
#define encode_fp16(to, values, count) CONVERT(from_float32_float16, to, values, count)
#define decode_fp16(values, from, count) CONVERT(to_float32_float16, values, from, count)

#define FOR_EACH_BLOCK(block, length) \
    for (size_t block = 0, length; (length = count < BLOCK ? count : BLOCK) != 0; block++, count -= length)

#define DEFINE_UNPACK(form, block_bytes, type, size)                                  \
    static void unpack_##form##_##type(KERNEL_PARAMETERS) {                           \
        float values[BLOCK];                                                          \
        FOR_EACH_BLOCK (block, length) {                                              \
            decode_##form(values, a + block * (block_bytes), length);                 \
            if (largest_magnitude(values, length) >= INFINITY_BITS) aux[0] = 1;       \
            CONVERT(from_float32_##type, out + block * BLOCK * size, values, length); \
        }                                                                             \
    }

#define DEFINE_FORM(form, block_bytes)                                                                     \
    static void pack_##form##_float32(KERNEL_PARAMETERS) {                                                 \
        float values[BLOCK], kept[BLOCK];                                                                  \
        FOR_EACH_BLOCK (block, length) {                                                                   \
            CONVERT(to_float32_float32, values, a + block * BLOCK * 4, length);                            \
            encode_##form(out + block * (block_bytes), values, length);                                    \
            decode_##form(kept, out + block * (block_bytes), length);                                      \
            for (size_t i = 0; i < length; i++) values[i] -= kept[i];                                      \
            CONVERT(from_float32_float32, aux + block * BLOCK * 4, values, length);                        \
        }                                                                                                  \
    }                                                                                                      \
    static void add_##form##_float32(KERNEL_PARAMETERS) {                                                  \
        float values[BLOCK];                                                                               \
        FOR_EACH_BLOCK (block, length) {                                                                   \
            size_t offset = block * BLOCK * 4;                                                             \
            decode_##form(values, a + block * (block_bytes), length);                                      \
            sum_float32(out + offset, (const uint8_t *)values, b + offset, NULL, length, no_coefficients); \
        }                                                                                                  \
    }                                                                                                      \
    DEFINE_UNPACK(form, block_bytes, float16, 2)                                                           \
    DEFINE_UNPACK(form, block_bytes, bfloat16, 2)                                                          \
    DEFINE_UNPACK(form, block_bytes, float32, 4)                                                           \
    DEFINE_UNPACK(form, block_bytes, float64, 8)

DEFINE_FORM(bf16, BLOCK * 2)
DEFINE_FORM(fp16, BLOCK * 2)
DEFINE_FORM(int8, BLOCK + 4)
DEFINE_FORM(int4, BLOCK / 2 + 4)
