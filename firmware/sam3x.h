/* The registers of the SAM3X8E that due.c uses, named as in Atmel's datasheet and in CMSIS. */
#ifndef SAM3X_H
#define SAM3X_H

#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define BIT(n) (1u << (n))

#define ID_UART 8
#define ID_PIOA 11
#define ID_PIOC 13
#define ID_TWI0 22
#define ID_TC6 33
#define ID_ADC 37

#define EEFC0_FMR REGISTER(0x400E0A00)
#define EEFC1_FMR REGISTER(0x400E0C00)
#define EEFC_FMR_FWS(n) ((n) << 8)

#define MATRIX_SCFG(slave) REGISTER(0x400E0440 + 4 * (slave))
#define MATRIX_SCFG_SLOT_CYCLE(n) (n)
#define MATRIX_SCFG_DEFMSTR_TYPE_LAST (1u << 16)

#define PMC_PCER0 REGISTER(0x400E0610)
#define PMC_PCER1 REGISTER(0x400E0700)
#define CKGR_MOR REGISTER(0x400E0620)
#define CKGR_MOR_MOSCXTEN BIT(0)
#define CKGR_MOR_MOSCRCEN BIT(3)
#define CKGR_MOR_MOSCXTST(n) ((n) << 8)
#define CKGR_MOR_KEY (0x37u << 16)
#define CKGR_MOR_MOSCSEL BIT(24)
#define CKGR_PLLAR REGISTER(0x400E0628)
#define CKGR_PLLAR_DIVA(n) (n)
#define CKGR_PLLAR_PLLACOUNT(n) ((n) << 8)
#define CKGR_PLLAR_MULA(n) ((n) << 16)
#define CKGR_PLLAR_ONE BIT(29)
#define PMC_MCKR REGISTER(0x400E0630)
#define PMC_MCKR_CSS_MASK 3u
#define PMC_MCKR_CSS_MAIN_CLK 1u
#define PMC_MCKR_CSS_PLLA_CLK 2u
#define PMC_MCKR_PRES_CLK_2 (1u << 4)
#define PMC_SR REGISTER(0x400E0668)
#define PMC_SR_MOSCXTS BIT(0)
#define PMC_SR_LOCKA BIT(1)
#define PMC_SR_MCKRDY BIT(3)
#define PMC_SR_MOSCSELS BIT(16)

#define RSTC_CR REGISTER(0x400E1A00)
#define RSTC_CR_PROCRST BIT(0)
#define RSTC_CR_PERRST BIT(2)
#define RSTC_CR_KEY (0xA5u << 24)
#define RSTC_SR REGISTER(0x400E1A04)
#define RSTC_SR_RSTTYP_MASK (7u << 8)
#define RSTC_SR_RSTTYP_WATCHDOG (2u << 8)
#define RSTC_SR_RSTTYP_SOFTWARE (3u << 8)

#define WDT_CR REGISTER(0x400E1A50)
#define WDT_CR_WDRSTT BIT(0)
#define WDT_CR_KEY (0xA5u << 24)
#define WDT_MR REGISTER(0x400E1A54)
#define WDT_MR_WDV(n) (n)
#define WDT_MR_WDRSTEN BIT(13)
#define WDT_MR_WDD(n) ((n) << 16)

#define PIOA 0x400E0E00
#define PIOC 0x400E1200
#define PIO_PER(port) REGISTER((port) + 0x00)
#define PIO_PDR(port) REGISTER((port) + 0x04)
#define PIO_OER(port) REGISTER((port) + 0x10)
#define PIO_SODR(port) REGISTER((port) + 0x30)
#define PIO_CODR(port) REGISTER((port) + 0x34)
#define PIO_PDSR(port) REGISTER((port) + 0x3C)
#define PIO_MDER(port) REGISTER((port) + 0x50)
#define PIO_PUDR(port) REGISTER((port) + 0x60)
#define PIO_ABSR(port) REGISTER((port) + 0x70)

#define UART_CR REGISTER(0x400E0800)
#define UART_CR_RSTRX BIT(2)
#define UART_CR_RSTTX BIT(3)
#define UART_CR_RXEN BIT(4)
#define UART_CR_TXEN BIT(6)
#define UART_MR REGISTER(0x400E0804)
#define UART_MR_PAR_NO (4u << 9)
#define UART_BRGR REGISTER(0x400E0820)
#define UART_RPR REGISTER(0x400E0900)
#define UART_RCR REGISTER(0x400E0904)
#define UART_TPR REGISTER(0x400E0908)
#define UART_TCR REGISTER(0x400E090C)
#define UART_RNPR REGISTER(0x400E0910)
#define UART_RNCR REGISTER(0x400E0914)
#define UART_PTCR REGISTER(0x400E0920)
#define UART_PTCR_RXTEN BIT(0)
#define UART_PTCR_TXTEN BIT(8)

/* Channel 0 of the third timer block, which the datasheet also calls TC6. */
#define TC_CCR REGISTER(0x40088000)
#define TC_CCR_CLKEN BIT(0)
#define TC_CCR_SWTRG BIT(2)
#define TC_CMR REGISTER(0x40088004)
#define TC_CMR_TCCLKS_TIMER_CLOCK1 0u /* MCK / 2 */
#define TC_CMR_EEVT_XC0 (1u << 10)
#define TC_CMR_WAVSEL_UP_RC (2u << 13)
#define TC_CMR_WAVE BIT(15)
#define TC_CMR_ACPA_CLEAR (2u << 16)
#define TC_CMR_ACPC_SET (1u << 18)
#define TC_CMR_ASWTRG_SET (1u << 22)
#define TC_RA REGISTER(0x40088014)
#define TC_RC REGISTER(0x4008801C)

/* TWI0, which Arduino calls Wire1. */
#define TWI_CR REGISTER(0x4008C000)
#define TWI_CR_START BIT(0)
#define TWI_CR_STOP BIT(1)
#define TWI_CR_MSEN BIT(2)
#define TWI_CR_MSDIS BIT(3)
#define TWI_CR_SVDIS BIT(5)
#define TWI_CR_SWRST BIT(7)
#define TWI_MMR REGISTER(0x4008C004)
#define TWI_MMR_IADRSZ_1_BYTE (1u << 8)
#define TWI_MMR_MREAD BIT(12)
#define TWI_MMR_DADR(n) ((n) << 16)
#define TWI_IADR REGISTER(0x4008C00C)
#define TWI_CWGR REGISTER(0x4008C010)
#define TWI_CWGR_CLDIV(n) (n)
#define TWI_CWGR_CHDIV(n) ((n) << 8)
#define TWI_CWGR_CKDIV(n) ((n) << 16)
#define TWI_SR REGISTER(0x4008C020)
#define TWI_SR_TXCOMP BIT(0)
#define TWI_SR_RXRDY BIT(1)
#define TWI_SR_NACK BIT(8)
#define TWI_RHR REGISTER(0x4008C030)

#define ADC_CR REGISTER(0x400C0000)
#define ADC_CR_START BIT(1)
#define ADC_MR REGISTER(0x400C0004)
#define ADC_MR_PRESCAL(n) ((n) << 8)
#define ADC_MR_STARTUP_SUT512 (8u << 16)
#define ADC_MR_SETTLING_AST17 (3u << 20)
#define ADC_MR_TRACKTIM(n) ((n) << 24)
#define ADC_MR_TRANSFER(n) ((n) << 28)
#define ADC_CHER REGISTER(0x400C0010)
#define ADC_ISR REGISTER(0x400C0030)
#define ADC_CDR(channel) REGISTER(0x400C0050 + 4 * (channel))

/* The Cortex-M3 core. */
#define SYST_CSR REGISTER(0xE000E010)
#define SYST_CSR_ENABLE BIT(0)
#define SYST_CSR_CLKSOURCE BIT(2)
#define SYST_CSR_COUNTFLAG BIT(16)
#define SYST_RVR REGISTER(0xE000E014)
#define SYST_CVR REGISTER(0xE000E018)
#define SCB_VTOR REGISTER(0xE000ED08)
#define DEMCR REGISTER(0xE000EDFC)
#define DEMCR_TRCENA BIT(24)
#define DWT_CTRL REGISTER(0xE0001000)
#define DWT_CTRL_CYCCNTENA BIT(0)
#define DWT_CYCCNT REGISTER(0xE0001004)

#endif
