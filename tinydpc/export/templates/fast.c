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

#if !defined(__GNUC__) || !defined(__thumb2__) || !defined(__ARM_FEATURE_SAT)
#define PAIR(sum, w0, w1) sum += (x0 + (uint32_t)(w1)) * (x1 + (uint32_t)(w0))
#define CROSS() cross += x0 * x1
#define SATURATE(sum, shift) sum = (uint32_t)saturate((int32_t)sum >> shift)
#define TERM(coefficient, column) sum += (int64_t)(coefficient) * v[column]
#else
/* The same four as Thumb-2 instructions: left to itself, gcc takes some 15 % longer.
 * An `add` holds a constant within +-4095, so a longer weight takes a second one. */
#define ADD(to, x, w) __asm__ volatile("add %0, %1, %2" : "=r"(to) : "r"(x), "n"(w))
#define MLA(sum, a, b) __asm__ volatile("mla %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b))
#define PAIR(sum, w0, w1) do { \
    uint32_t a, b; \
    ADD(a, x0, (w1) % 4096); \
    if ((w1) / 4096) ADD(a, a, (w1) / 4096 * 4096); \
    ADD(b, x1, (w0) % 4096); \
    if ((w0) / 4096) ADD(b, b, (w0) / 4096 * 4096); \
    MLA(sum, a, b); \
} while (0)
#define CROSS() MLA(cross, x0, x1)
#define SATURATE(sum, shift) __asm__("ssat %0, #16, %0, asr %1" : "+r"(sum) : "n"(shift))
#define TERM(coefficient, column) \
    __asm__ volatile("smlal %Q0, %R0, %1, %2" : "+r"(sum) : "r"(coefficient), "r"(v[column]))
#endif
