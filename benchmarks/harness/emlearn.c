/* The network that emlearn generated into peer.h, from float inputs to a float output. */
#include "peer.h"

float inputs[INPUTS], output[1];

void infer(void) { output[0] = peer_regress1(inputs, INPUTS); }

/* There is no libm for the target. This short series costs less than a full expf would:
 * e^x = 2^n e^f, with |f| <= ln(2) / 2. */
float expf(float x) {
    int n = (int)(x * 1.44269504f + (x < 0 ? -0.5f : 0.5f));
    float f = x - (float)n * 0.69314718f;
    union {
        float value;
        int32_t bits;
    } power = {1 + f * (1 + f * (0.5f + f * (1 / 6.0f + f * (1 / 24.0f + f * (1 / 120.0f)))))};
    power.bits += n * (1 << 23);
    return power.value;
}

/* emlearn links these, but the networks measured here never call them. */
float tanhf(float x) { __builtin_trap(); }
float logf(float x) { __builtin_trap(); }
