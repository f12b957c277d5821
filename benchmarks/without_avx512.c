/* Hides AVX-512 and VNNI from every library in a process, so that one machine can measure the AVX2 kernels of all.
 *
 *     cc -shared -fPIC benchmarks/without_avx512.c -o without_avx512.so
 *     LD_PRELOAD=$PWD/without_avx512.so depthwise bench suite
 *
 * It makes the CPUID instruction fault, and answers in its place. That needs Linux, and `cpuid_fault` in /proc/cpuinfo.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* The bits of those features in leaf 7: in EBX, ECX and EDX of its first subleaf, and in EAX of its second. */
enum { HIDDEN_B = 0xdc230000, HIDDEN_C = 0x5942, HIDDEN_D = 0x80010c, HIDDEN_A = 0x30 };

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)saved[REG_RIP], "\x0f\xa2", 2)) {
        signal(number, SIG_DFL);  /* a real fault, which now repeats */
        return;
    }
    unsigned leaf = saved[REG_RAX], subleaf = saved[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && subleaf == 0) b &= ~HIDDEN_B, c &= ~HIDDEN_C, d &= ~HIDDEN_D;
    if (leaf == 7 && subleaf == 1) a &= ~HIDDEN_A;
    saved[REG_RAX] = a, saved[REG_RBX] = b, saved[REG_RCX] = c, saved[REG_RDX] = d;
    saved[REG_RIP] += 2;
}

__attribute__((constructor)) static void begin(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0)) {
        perror("this machine cannot make CPUID fault");
        exit(1);
    }
}
