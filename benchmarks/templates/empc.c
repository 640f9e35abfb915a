/* Explicit MPC by sequential search. Written by benchmarks/empc.py. */
#include "dpc.h"

#define REGIONS $regions
#define U_LOW $u_low
#define U_HIGH $u_high
#define ABSURD 1e6f

enum { ANGLE, RATE, SUM, REFERENCE, PARAMETERS };

/* The coefficients of the parameters, then a constant. */
typedef float affine[PARAMETERS + 1];

static const float box[PARAMETERS][2] = {
$box
};

static const uint8_t facet_counts[REGIONS] = {
$counts
};

/* Region after region. A point is inside where none of its facets is positive. */
static const affine facets[] = {
$facets
};

static const affine laws[REGIONS] = {
$laws
};

static float evaluate(const affine row, const float *p)
{
    float value = row[PARAMETERS];
    for (int i = 0; i < PARAMETERS; i++)
        value += row[i] * p[i];
    return value;
}

/* The first region that holds p, or REGIONS if none does. */
static int locate(const float *p)
{
    const affine *first = facets;
    for (int region = 0; region < REGIONS; region++) {
        const affine *facet = first, *end = first + facet_counts[region];
        while (facet < end && evaluate(*facet, p) <= 0.0f)
            facet++;
        if (facet == end)
            return region;
        first = end;
    }
    return REGIONS;
}

static float clip(float value, float low, float high)
{
    return value < low ? low : value > high ? high : value;
}

/* NaN fails both comparisons. */
static int usable(float value)
{
    return value > -ABSURD && value < ABSURD;
}

void dpc_reset(dpc_state *s)
{
    s->angle = 0.0f;
    s->sum = 0.0f;
    s->started = 0;
}

unsigned dpc_step(dpc_state *s, const float *y, const float *r, float *u)
{
    if (!usable(*y) || !usable(*r)) {
        *u = U_LOW;
        return DPC_BAD_INPUT;
    }
    unsigned status = 0;
    float rate = s->started ? (*y - s->angle) * (1e6f / DPC_PERIOD_US) : 0.0f;
    float p[PARAMETERS] = {*y, rate, s->sum, *r};
    for (int i = 0; i < PARAMETERS; i++) {
        if (p[i] < box[i][0] || p[i] > box[i][1]) {
            p[i] = clip(p[i], box[i][0], box[i][1]);
            status |= i == REFERENCE ? DPC_REFERENCE_CLIPPED : DPC_CLAMPED;
        }
    }

    int region = locate(p);
    if (region == REGIONS) {
        /* No input can keep the state limits from here, so saturate the unconstrained law. */
        region = 0;
        status |= DPC_CLAMPED;
    }
    *u = clip(evaluate(laws[region], p), U_LOW, U_HIGH);

    s->angle = *y;
    s->sum = p[SUM] + p[ANGLE] - p[REFERENCE];
    s->started = 1;
    return status;
}
