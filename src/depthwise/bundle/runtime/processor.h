// Asks whether the processor has a feature. The records come from processors.py and arm_features.py.

#ifdef __x86_64__

#include <cpuid.h>

typedef struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, saved_registers;
} Feature;

static int is_present(const Feature *feature) {
    unsigned words[4], saved = 0, high;
    __cpuid(1, words[0], words[1], words[2], words[3]);
    // Wide registers can be used only if the system saves them.
    if (words[2] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
#ifdef __APPLE__
    saved |= 0xE0;  // macOS begins to save AVX-512's at their first use
#endif
    return __get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3) &&
           (words[feature->word] >> feature->bit & 1) && (saved & feature->saved_registers) == feature->saved_registers;
}

#else

typedef struct {
    const char *name;
    int hwcap_bit;
    const char *sysctl;
    int processor_feature;
} Feature;

#if defined(_WIN32)
#include <windows.h>

static int is_present(const Feature *feature) { return IsProcessorFeaturePresent(feature->processor_feature); }

#elif defined(__APPLE__)
#include <sys/sysctl.h>

static int is_present(const Feature *feature) {
    int value = 0;
    return !sysctlbyname(feature->sysctl, &value, &(size_t){sizeof value}, NULL, 0) && value;
}

#else
#include <sys/auxv.h>

static int is_present(const Feature *feature) { return getauxval(AT_HWCAP) >> feature->hwcap_bit & 1; }

#endif
#endif
