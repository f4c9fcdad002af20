/* Preloaded, makes a process see a CPU with nothing newer than AVX2, for libraries that have no such switch.
 * AVX-VNNI stays if KEEP_VNNI is 1.
 *
 * Linux can make CPUID fault in one process, on CPUs with the flag cpuid_fault. The handler answers instead.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *fault, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (fault->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], "\x0F\xA2", 2) != 0) {
        signal(number, SIG_DFL); /* A real fault, which now happens again. */
        return;
    }
    const unsigned leaf = (unsigned)registers[REG_RAX], subleaf = (unsigned)registers[REG_RCX];
    unsigned a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) {
        b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL | bit_AVX512IFMA);
        c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG | bit_AVX512VPOPCNTDQ);
        c &= ~bit_GFNI;
        d &= ~(bit_AVX512FP16 | bit_AMX_TILE | bit_AMX_INT8 | bit_AMX_BF16);
    } else if (leaf == 7) {
        a &= KEEP_VNNI && subleaf == 1 ? bit_AVXVNNI : 0;
        b = c = d = 0; /* AVX10 and all that came later. */
    }
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    __typeof__(sigaction) *real = dlsym(RTLD_NEXT, "sigaction");
    return real(number, action, previous);
}

/* Keeps the handler above in place. Python's faulthandler, which every worker enables, would replace it. */
int sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    return real_sigaction(number, number == SIGSEGV ? NULL : action, previous);
}

__attribute__((constructor)) static void begin(void) {
    real_sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0) == 0) return;
    perror("cannot intercept CPUID");
    exit(1);
}
