/* board.h on this computer, so that the portable code can run under the sanitisers.
 * Each period takes one command's worth of stdin. Reports go to stdout. The angle is the duty. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "board.h"

static unsigned motor;
static uint8_t inbox[sizeof(command_t)];
static size_t waiting;

cause_t board_init(void) { return RESET; }
void board_feed_watchdog(void) {}
uint32_t board_cycles(void) { return 0; }
void board_sensor_reset(void) {}
unsigned board_potentiometer(void) { return inbox[8] * 16u; }

bool board_wait(void)
{
    waiting = fread(inbox, 1, sizeof inbox, stdin);
    if (waiting == 0)
        exit(0);
    return true;
}

void board_motor(unsigned duty)
{
    assert(duty <= FULL_DUTY);
    motor = duty;
}

bool board_sensor_read(uint8_t address, uint8_t *bytes, size_t count)
{
    bytes[0] = address == 0x0B ? 0x20 : 0;
    if (count == 2)
        bytes[1] = (uint8_t)(motor < 20 ? 10 * motor : 200);
    return true;
}

size_t board_receive(const uint8_t **bytes)
{
    size_t count = waiting;
    *bytes = inbox;
    waiting = 0;
    return count;
}

void board_send(const report_t *reports, size_t count)
{
    assert(count == 1 || count == 2);
    uint8_t phase = reports[count - 1].phase;
    assert(motor == 0 || phase == CHECKING || phase == RUNNING);
    fwrite(reports, sizeof *reports, count, stdout);
}
