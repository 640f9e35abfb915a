/* The exported network alone, from int16 features to its int32 sum. */
#include "dpc.c"

int16_t inputs[ERRORS + CONTEXTS];
int32_t output[NU];

void infer(void) { network(inputs, output); }
