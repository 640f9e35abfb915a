/* The weights are part of the instructions, so to have them in RAM the code must run there. */
#if WEIGHTS_IN_RAM && defined(__GNUC__) && defined(__arm__)
#define KERNEL OUTLINE __attribute__((section(".ramfunc")))
#else
#define KERNEL OUTLINE
#endif

/* Winograd's inner product needs one multiplication for two weights:
 *
 *     w0 x0 + w1 x1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
 *
 * `cross`, the sum of x0 x1, is the same for every neuron, and the sum of w0 w1 is in the bias.
 * The terms may wrap around, but their total fits int32, so in uint32 the result is exact. */
#define SINGLE(sum, w0) sum += x0 * (uint32_t)(w0)
#define LONG_PAIR(sum, w0, w1) sum += (x0 + (uint32_t)(w1)) * (x1 + (uint32_t)(w0))

#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_SAT)
/* The macros of the #else branch, as instructions: left to itself, gcc takes a quarter longer.
 * PAIR is for weights within +-4095, which fit inside an `add`. */
#define PAIR(sum, w0, w1) do { \
    uint32_t a, b; \
    __asm__ volatile("add %1, %3, %6\n\tadd %2, %4, %5\n\tmla %0, %1, %2, %0" \
                     : "+r"(sum), "=&r"(a), "=&r"(b) : "r"(x0), "r"(x1), "n"(w0), "n"(w1)); \
} while (0)
#define CROSS() __asm__ volatile("mla %0, %1, %2, %0" : "+r"(cross) : "r"(x0), "r"(x1))
#define SATURATE(sum, shift) __asm__("ssat %0, #16, %0, asr %1" : "+r"(sum) : "n"(shift))
#define TERM(coefficient, column) \
    __asm__ volatile("smlal %Q0, %R0, %1, %2" : "+r"(sum) : "r"(coefficient), "r"(v[column]))
#else
#define PAIR LONG_PAIR
#define CROSS() cross += x0 * x1
#define SATURATE(sum, shift) sum = (uint32_t)saturate((int32_t)sum >> shift)
#define TERM(coefficient, column) sum += (int64_t)(coefficient) * v[column]
#endif
