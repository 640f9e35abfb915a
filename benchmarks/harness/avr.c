/* Replays readings.inc through an exported controller on an ATmega328P.
 * Prints the status, the cycles and u of each step, and at the end the deepest stack. */
#include <avr/interrupt.h>
#include <avr/io.h>
#include <avr/pgmspace.h>
#include <avr/sleep.h>
#include <string.h>

#include "dpc.h"

enum { WIDTH = DPC_NY * (DPC_PREVIEW + 2), PAINT = 0xA5, CYCLES_PER_TICK = 64 };

static const uint32_t recorded[] PROGMEM = {
#include "readings.inc"
};
static dpc_state state;
static float readings[WIDTH], u[DPC_NU];
extern uint8_t __heap_start; /* the first byte above the static variables */

static void put(char character) {
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = character;
}

static void print(uint32_t word) {
    put('<');
    for (int shift = 28; shift >= 0; shift -= 4) {
        uint8_t digit = word >> shift & 15;
        put(digit < 10 ? '0' + digit : 'a' + digit - 10);
    }
    put('>');
    put('\n');
}

int main(void) {
    UCSR0B = _BV(TXEN0);
    TCCR1B = _BV(CS11) | _BV(CS10); /* clock / 64 */
    volatile uint8_t *top = (uint8_t *)SP, *deepest = &__heap_start;
    for (volatile uint8_t *byte = deepest; byte < top; byte++) *byte = PAINT;

    dpc_reset(&state);
    for (unsigned k = 0; k < sizeof recorded / sizeof readings; k++) {
        memcpy_P(readings, &recorded[k * WIDTH], sizeof readings);
        uint16_t before = TCNT1;
        unsigned status = dpc_step(&state, readings, readings + DPC_NY, u);
        uint16_t ticks = TCNT1 - before;
        print(status);
        print((uint32_t)ticks * CYCLES_PER_TICK);
        for (int i = 0; i < DPC_NU; i++) {
            uint32_t bits;
            memcpy(&bits, &u[i], sizeof bits);
            print(bits);
        }
    }
    while (*deepest == PAINT) deepest++;
    print(top - deepest);

    cli(); /* simavr exits when the processor sleeps with interrupts off */
    sleep_mode();
}
