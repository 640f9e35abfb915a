/* Feeds one controller, exported as `fast` and as `compact`, with seeded hostile input.
 * Usage: fuzz_step SEED STEPS. Build it with the address and undefined-behaviour sanitizers. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "compact/compact.h"
#include "fast/fast.h"
#include "ranges.h" /* y_range, u_range, u_safe and slew, from the float controller */

enum { NY = FAST_NY, NU = FAST_NU, NR = NY * (FAST_PREVIEW + 1) };

static uint64_t seed;
static double last[NU]; /* what the plant has now; NaN if that is not known */

static uint32_t draw(void) { /* Knuth's 64-bit linear congruential generator */
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(seed >> 32);
}

static float any_bits(void) {
    uint32_t bits = draw();
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The higher the mood, the worse the reading. Mood 1 sits on the rails, where sums are largest. */
static float reading(int channel, unsigned mood) {
    static const float odd[] = {NAN, -NAN, INFINITY, -INFINITY, 0.0f, -0.0f, 1e-45f, 3.4e38f};
    double low = y_range[channel][0], width = y_range[channel][1] - low;
    double share = draw() / 4294967296.0;
    if (mood == 1) share = draw() % 2;
    if (mood == 2) share = 62 * share - 30.5;
    if (mood == 3 && draw() % NR == 0) return odd[draw() % 8];
    if (mood == 4 && draw() % NR == 0) return any_bits();
    return (float)(low + share * width);
}

static void step_floats(fast_state *a, compact_state *b) {
    float y[NY], r[NR], u[NU], same_u[NU];
    unsigned mood = draw() % 5;
    int finite = 1;
    for (int i = 0; i < NY; i++) finite &= isfinite(y[i] = reading(i, mood)) != 0;
    for (int i = 0; i < NR; i++) finite &= isfinite(r[i] = reading(i % NY, mood)) != 0;

    fast_state before = *a;
    unsigned status = fast_step(a, y, r, u);
    assert(status == compact_step(b, y, r, same_u) && memcmp(u, same_u, sizeof u) == 0);
    assert(status < 16);
    if (!finite) assert(status == FAST_BAD_INPUT);
    if (mood < 2) assert(!(status & FAST_BAD_INPUT));
    for (int i = 0; i < NU; i++) {
        double low = u_range[i][0], high = u_range[i][1], step = fabs(u[i] - last[i]);
        assert(u[i] >= low && u[i] <= high);
        if (last[i] >= low && last[i] <= high) assert(step <= slew[i]);
        if (status & FAST_BAD_INPUT) /* at the safe input, or on the way there at full speed */
            assert(u[i] == u_safe[i] || isnan(step) || step > 0.999 * slew[i]);
        last[i] = u[i];
    }
    if (status & FAST_BAD_INPUT) assert(a->started == before.started);
}

static void apply(fast_state *a, compact_state *b) {
    float u[NU];
    for (int i = 0; i < NU; i++) {
        double share = draw() / 4294967296.0;
        double inside = share * u_range[i][0] + (1 - share) * u_range[i][1];
        u[i] = draw() % 4 ? (float)inside : any_bits();
        if (isfinite(u[i])) last[i] = u[i];
    }
    fast_applied(a, u), compact_applied(b, u);
}

static void step_counts(fast_state *a, compact_state *b) {
    int32_t y[NY], r[NR], u[NU], same_u[NU];
    unsigned shift = draw() % 12;
    for (int i = 0; i < NY; i++) y[i] = draw() % 64 ? (int32_t)draw() >> shift : INT32_MIN;
    for (int i = 0; i < NR; i++) r[i] = (int32_t)draw() >> shift;
    assert(fast_step_counts(a, y, r, u) == compact_step_counts(b, y, r, same_u));
    assert(memcmp(u, same_u, sizeof u) == 0);
    for (int i = 0; i < NU; i++) u[i] = (int32_t)draw() >> shift, last[i] = NAN;
    if (draw() % 2) fast_applied_counts(a, u), compact_applied_counts(b, u);
}

int main(int argc, char **argv) {
    assert(argc == 3);
    seed = strtoull(argv[1], NULL, 10);
    fast_state a;
    compact_state b;
    for (long k = 0, steps = atol(argv[2]); k < steps; k++) {
        if (k == 0 || draw() % 500 == 0) {
            fast_reset(&a), compact_reset(&b);
            for (int i = 0; i < NU; i++) last[i] = NAN;
        }
        while (draw() % 4 == 0) apply(&a, &b);
        (draw() % 8 ? step_floats : step_counts)(&a, &b);
        assert(memcmp(a.v, b.v, sizeof a.v) == 0);
    }
    return 0;
}
