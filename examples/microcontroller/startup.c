/* Minimal start-up code for a Cortex-M4. On a real board, use the vendor's start-up file instead. */
#include <stdint.h>
#include <stdlib.h>

void _start(void); /* newlib's entry point, which sets up the stack and calls main */

static void handle_reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xf << 20; /* enable the FPU */
    __asm__ volatile("dsb; isb");
    _start();
}

static void handle_fault(void) { _Exit(EXIT_FAILURE); }

__attribute__((section(".vectors"), used)) void (*const vectors[])(void) = {
    (void (*)(void))0x20010000, handle_reset, handle_fault, handle_fault};
