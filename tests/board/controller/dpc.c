#include "dpc.h"

void dpc_reset(dpc_state *s)
{
    s->sum = 0.0f;
}

/* Runs exactly 2 * count instructions. */
static void spin(unsigned count)
{
    __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(count) : : "cc");
}

unsigned dpc_step(dpc_state *s, const float *y, const float *r, float *u)
{
    s->sum += r[0] - *y;
    *u = r[0] < 0.0f ? 1.0f : 0.75f + r[DPC_PREVIEW] + s->sum / 512.0f;

    /* The whole part of a negative reference selects a trick; see virtual_board.py. */
    switch ((int)r[0]) {
    case -1:
        __builtin_trap();
    case -2:
        for (;;) {
        }
    case -3:
        spin(252000);
        break;
    case -4:
        spin(5000);
        break;
    case -5:
        *u = __builtin_nanf("");
        return 1;
    case -6:
        spin(168000);
        break;
    case -7:
        return 8; /* a wild reading was skipped */
    }
    return 0;
}
