/* board.h for an Arduino Due with an AeroShield. Nothing here uses an interrupt. */
#include "board.h"
#include "sam3x.h"

#define MCK_MHZ 84

/* D7 (PC23) enables the motor's supply when it floats, so it is left as reset leaves it. */
#define PIN_MOTOR BIT(25)           /* PC25: D5, TIOA6 as peripheral B */
#define PINS_UART (BIT(8) | BIT(9)) /* PA8, PA9: the programming port */
#define PIN_SDA BIT(17)             /* PA17: SDA1 */
#define PIN_SCL BIT(18)             /* PA18: SCL1 */
#define PIN_POTENTIOMETER BIT(22)   /* PA22: A3 */
#define POTENTIOMETER_CHANNEL 4

#define PWM_COUNTS 42000   /* 1 kHz, as in the vendor's recordings */
#define UART_DIVISOR 45    /* 46 is nearer 115200 baud, but 45 is nearer the USB bridge's rate */
#define WATCHDOG_COUNTS 12 /* of 3.9 ms; 35 to 77 ms over the tolerance of its RC clock */
#define AS5600_ADDRESS 0x36
#define TWI_POLLS 20000 /* at least 1 ms; the longest wait for a byte is 0.4 ms */

/* Both are read or written by the UART's DMA. The inbox holds 44 ms of input. */
static uint8_t inbox[512];
static report_t outbox[2];

/* Keeps the compiler from moving memory accesses across the start or the end of a DMA transfer. */
#define BARRIER() __asm__ volatile("" ::: "memory")

/* ---- Clock, watchdog and time ---- */

static void wait_for_pmc(uint32_t flag)
{
    while (!(PMC_SR & flag)) {
    }
}

/* 12 MHz from the crystal, times 14, divided by 2. */
static void start_clock(void)
{
    const uint32_t oscillators =
        CKGR_MOR_KEY | CKGR_MOR_MOSCXTST(8) | CKGR_MOR_MOSCRCEN | CKGR_MOR_MOSCXTEN;

    EEFC0_FMR = EEFC_FMR_FWS(4);
    EEFC1_FMR = EEFC_FMR_FWS(4);
    if (!(CKGR_MOR & CKGR_MOR_MOSCSEL)) {
        CKGR_MOR = oscillators;
        wait_for_pmc(PMC_SR_MOSCXTS);
    }
    CKGR_MOR = oscillators | CKGR_MOR_MOSCSEL;
    wait_for_pmc(PMC_SR_MOSCSELS);
    PMC_MCKR = (PMC_MCKR & ~PMC_MCKR_CSS_MASK) | PMC_MCKR_CSS_MAIN_CLK;
    wait_for_pmc(PMC_SR_MCKRDY);
    CKGR_PLLAR =
        CKGR_PLLAR_ONE | CKGR_PLLAR_MULA(14 - 1) | CKGR_PLLAR_PLLACOUNT(63) | CKGR_PLLAR_DIVA(1);
    wait_for_pmc(PMC_SR_LOCKA);
    /* The prescaler goes first, or the core would run at 168 MHz for a moment. */
    PMC_MCKR = PMC_MCKR_PRES_CLK_2 | PMC_MCKR_CSS_MAIN_CLK;
    wait_for_pmc(PMC_SR_MCKRDY);
    PMC_MCKR = PMC_MCKR_PRES_CLK_2 | PMC_MCKR_CSS_PLLA_CLK;
    wait_for_pmc(PMC_SR_MCKRDY);
}

/* Keep each RAM bank connected to the last master that used it. Klipper's port to this chip
 * reports that, as a reset leaves the bus matrix, every access to RAM costs one more cycle. */
static void speed_up_ram(void)
{
    for (unsigned bank = 0; bank < 2; bank++)
        MATRIX_SCFG(bank) = MATRIX_SCFG_SLOT_CYCLE(64) | MATRIX_SCFG_DEFMSTR_TYPE_LAST;
}

static void start_timers(void)
{
    /* WDRPROC stays clear, so that the watchdog resets the motor's timer and pin as well. */
    WDT_MR = WDT_MR_WDV(WATCHDOG_COUNTS) | WDT_MR_WDRSTEN | WDT_MR_WDD(0xFFF);
    DEMCR |= DEMCR_TRCENA;
    DWT_CTRL |= DWT_CTRL_CYCCNTENA;
    SYST_RVR = PERIOD_US * MCK_MHZ - 1;
    SYST_CVR = 0;
    SYST_CSR = SYST_CSR_CLKSOURCE | SYST_CSR_ENABLE;
}

bool board_wait(void)
{
    if (SYST_CSR & SYST_CSR_COUNTFLAG)
        return false;
    while (!(SYST_CSR & SYST_CSR_COUNTFLAG)) {
    }
    return true;
}

void board_feed_watchdog(void)
{
    WDT_CR = WDT_CR_KEY | WDT_CR_WDRSTT;
}

uint32_t board_cycles(void)
{
    return DWT_CYCCNT;
}

/* ---- Motor ---- */

static void start_pwm(void)
{
    TC_CMR = TC_CMR_TCCLKS_TIMER_CLOCK1 | TC_CMR_WAVE | TC_CMR_WAVSEL_UP_RC | TC_CMR_EEVT_XC0 |
             TC_CMR_ASWTRG_SET | TC_CMR_ACPC_SET | TC_CMR_ACPA_CLEAR;
    TC_RC = PWM_COUNTS;
    PIO_ABSR(PIOC) |= PIN_MOTOR;
}

void board_motor(unsigned duty)
{
    if (duty == 0) {
        /* Take the pin away from the timer, so that off depends on nothing else. */
        PMC_PCER0 = BIT(ID_PIOC);
        PIO_CODR(PIOC) = PIN_MOTOR;
        PIO_OER(PIOC) = PIN_MOTOR;
        PIO_PER(PIOC) = PIN_MOTOR;
        PIO_PUDR(PIOC) = PIN_MOTOR;
        return;
    }
    /* The pin falls when the count meets RA. The 1 puts RA out of its reach at full duty. */
    TC_RA = duty * PWM_COUNTS / FULL_DUTY + 1;
    /* Restart the count: had it already passed the new RA, the pin would miss its fall. */
    TC_CCR = TC_CCR_CLKEN | TC_CCR_SWTRG;
    PIO_PDR(PIOC) = PIN_MOTOR;
}

/* ---- Sensor bus. It has no write path, so it cannot burn the AS5600's fuses. ---- */

/* Release (high) or pull down (low) one line, for at least 5 us. */
static void set_line(uint32_t pin, bool high)
{
    if (high)
        PIO_SODR(PIOA) = pin;
    else
        PIO_CODR(PIOA) = pin;
    for (volatile int i = 0; i < 100; i++) {
    }
}

/* A reset in mid-byte leaves the sensor holding SDA low. Clock that byte out and send a stop. */
static void clear_bus(void)
{
    PIO_SODR(PIOA) = PIN_SDA | PIN_SCL;
    PIO_MDER(PIOA) = PIN_SDA | PIN_SCL;
    PIO_OER(PIOA) = PIN_SDA | PIN_SCL;
    PIO_PER(PIOA) = PIN_SDA | PIN_SCL;
    set_line(PIN_SCL, true);
    for (int pulse = 0; pulse < 9 && !(PIO_PDSR(PIOA) & PIN_SDA); pulse++) {
        set_line(PIN_SCL, false);
        set_line(PIN_SCL, true);
    }
    set_line(PIN_SDA, false);
    set_line(PIN_SDA, true);
    PIO_PDR(PIOA) = PIN_SDA | PIN_SCL;
}

void board_sensor_reset(void)
{
    clear_bus();
    TWI_CR = TWI_CR_SWRST;
    (void)TWI_RHR;
    TWI_CR = TWI_CR_MSDIS | TWI_CR_SVDIS;
    TWI_CR = TWI_CR_MSEN;
    TWI_CWGR = TWI_CWGR_CKDIV(1) | TWI_CWGR_CHDIV(208) | TWI_CWGR_CLDIV(208); /* 100 kHz */
    TWI_MMR = TWI_MMR_DADR(AS5600_ADDRESS) | TWI_MMR_MREAD | TWI_MMR_IADRSZ_1_BYTE;
}

static bool wait_for_twi(uint32_t flag)
{
    for (int poll = 0; poll < TWI_POLLS; poll++) {
        uint32_t status = TWI_SR; /* once only: reading clears NACK */
        if (status & TWI_SR_NACK)
            return false;
        if (status & flag)
            return true;
    }
    return false;
}

bool board_sensor_read(uint8_t address, uint8_t *bytes, size_t count)
{
    (void)TWI_RHR; /* a byte left over would shift this read */
    TWI_IADR = address;
    TWI_CR = count == 1 ? TWI_CR_START | TWI_CR_STOP : TWI_CR_START;
    for (size_t i = 0; i < count; i++) {
        if (!wait_for_twi(TWI_SR_RXRDY))
            return false;
        if (i + 2 == count) /* reading RHR lets the last byte finish, so STOP must come first */
            TWI_CR = TWI_CR_STOP;
        bytes[i] = (uint8_t)TWI_RHR;
    }
    return wait_for_twi(TWI_SR_TXCOMP);
}

/* ---- Potentiometer ---- */

static void start_adc(void)
{
    PIO_PUDR(PIOA) = PIN_POTENTIOMETER;
    ADC_MR = ADC_MR_PRESCAL(9) | ADC_MR_STARTUP_SUT512 | ADC_MR_SETTLING_AST17 |
             ADC_MR_TRACKTIM(15) | ADC_MR_TRANSFER(1); /* 4.2 MHz, and the longest settling */
    ADC_CHER = BIT(POTENTIOMETER_CHANNEL);
}

unsigned board_potentiometer(void)
{
    ADC_CR = ADC_CR_START;
    while (!(ADC_ISR & BIT(POTENTIOMETER_CHANNEL))) { /* bounded by the watchdog */
    }
    return ADC_CDR(POTENTIOMETER_CHANNEL) % FULL_TURN;
}

/* ---- Serial line. The UART holds one byte only, so DMA moves them while the loop works. ---- */

static void start_uart(void)
{
    PIO_PDR(PIOA) = PINS_UART;
    UART_CR = UART_CR_RSTRX | UART_CR_RSTTX;
    UART_MR = UART_MR_PAR_NO;
    UART_BRGR = UART_DIVISOR;
    UART_RPR = (uintptr_t)inbox;
    UART_RCR = sizeof inbox;
    UART_PTCR = UART_PTCR_RXTEN | UART_PTCR_TXTEN;
    UART_CR = UART_CR_RXEN | UART_CR_TXEN;
}

size_t board_receive(const uint8_t **bytes)
{
    static size_t tail;
    if (UART_RNCR == 0) { /* the inbox follows itself, which makes it a ring */
        UART_RNPR = (uintptr_t)inbox;
        UART_RNCR = sizeof inbox;
    }
    size_t head = (UART_RPR - (uintptr_t)inbox) % sizeof inbox;
    BARRIER();
    size_t count = (head < tail ? sizeof inbox : head) - tail;
    *bytes = &inbox[tail];
    tail = (tail + count) % sizeof inbox;
    return count;
}

void board_send(const report_t *reports, size_t count)
{
    if (UART_TCR != 0)
        return;
    BARRIER();
    for (size_t i = 0; i < count; i++)
        outbox[i] = reports[i];
    BARRIER();
    UART_TPR = (uintptr_t)outbox;
    UART_TCR = count * sizeof(report_t);
}

cause_t board_init(void)
{
    start_clock();
    speed_up_ram();
    PMC_PCER0 = BIT(ID_UART) | BIT(ID_PIOA) | BIT(ID_TWI0);
    PMC_PCER1 = BIT(ID_TC6 - 32) | BIT(ID_ADC - 32);
    start_pwm();
    start_adc();
    start_uart();
    start_timers();

    switch (RSTC_SR & RSTC_SR_RSTTYP_MASK) {
    case RSTC_SR_RSTTYP_WATCHDOG:
        return HANG;
    case RSTC_SR_RSTTYP_SOFTWARE: /* see fault() in startup.c */
        return CPU_FAULT;
    default:
        return RESET;
    }
}
