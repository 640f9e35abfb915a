/* What runs before main and after a CPU fault, and the little of a C library that gcc expects. */
#include "board.h"
#include "dpc.h"
#include "sam3x.h"

/* From due.ld. */
extern uint32_t data_in_flash[], data_start[], data_end[], bss_start[], bss_end[], stack_top[];

int main(void);
void reset(void);

/* The timer would keep the motor turning. After the reset, board_init reports the fault. */
static void fault(void)
{
    board_motor(0);
    RSTC_CR = RSTC_CR_KEY | RSTC_CR_PROCRST | RSTC_CR_PERRST;
    for (;;) {
    }
}

/* No peripheral interrupt is ever enabled, so the table ends with the core's exceptions.
 * After them, at byte 64 of the image, the host finds the hash that the board must report. */
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*reset)(void);
    void (*exceptions[14])(void);
    uint32_t hash;
} vectors = {stack_top, reset, {[0 ... 13] = fault}, DPC_HASH};

void reset(void)
{
    board_motor(0); /* until now only the shield's pull-down holds the gate low */
    SCB_VTOR = (uintptr_t)&vectors;
    for (uint32_t *from = data_in_flash, *to = data_start; to < data_end;)
        *to++ = *from++;
    for (uint32_t *to = bss_start; to < bss_end;)
        *to++ = 0;
    main();
}

void *memcpy(void *to, const void *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
    return to;
}

void *memset(void *to, int value, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((uint8_t *)to)[i] = (uint8_t)value;
    return to;
}
