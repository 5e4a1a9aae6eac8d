/* Sets a thread's flush-to-zero and rounding modes aside. The arithmetic in between must be in a function
 * called through a pointer, or the compiler may move it across the switch. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef unsigned float_mode;
enum { STANDARD_MODE = 0x1F80, STATUS_FLAGS = 0x3F };

static inline float_mode enter_standard_mode(void) {
    float_mode mode = _mm_getcsr();
    if ((mode & ~STATUS_FLAGS) != STANDARD_MODE) _mm_setcsr(STANDARD_MODE);
    return mode;
}

static inline void restore_mode(float_mode mode) {
    if ((mode & ~STATUS_FLAGS) != STANDARD_MODE) _mm_setcsr(mode);
}

#elif defined(__aarch64__)
typedef uint64_t float_mode;

static inline float_mode enter_standard_mode(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode != 0) __asm__ volatile("msr fpcr, xzr" ::: "memory");
    return mode;
}

static inline void restore_mode(float_mode mode) {
    if (mode != 0) __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory");
}

#else
#include <fenv.h>

typedef fenv_t float_mode;

static inline float_mode enter_standard_mode(void) {
    float_mode mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    return mode;
}

static inline void restore_mode(float_mode mode) { fesetenv(&mode); }
#endif
