// What a bundle needs of the operating system: the threads and locks that CPython otherwise gives pool.ll, files,
// and the number of cores. A lock is a semaphore of one, since a thread other than its holder releases it.

static long least(long first, long second) { return first < second ? first : second; }

#ifdef _WIN32

#include <process.h>
#include <windows.h>

typedef void Lock;

static Lock *allocate_lock(void) { return CreateSemaphoreW(NULL, 1, 1, NULL); }

static int acquire(Lock *lock, int waits) { return WaitForSingleObject(lock, INFINITE) == WAIT_OBJECT_0; }

static void release(Lock *lock) { ReleaseSemaphore(lock, 1, NULL); }

static int give_way(void) { return SwitchToThread(); }

static int start_thread(void (*serve)(void *), void *thread) {
    return _beginthread(serve, 0, thread) == (uintptr_t)-1 ? -1 : 0;
}

// Workers never end, so their code must never be unloaded.
static void stay_loaded_and_handle_forks(void (*in_child)(void)) {
    HMODULE module;
    DWORD flags = GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS;
    GetModuleHandleExW(flags, (void *)in_child, &module);
}

static FILE *open_for_reading(const char *path) {
    wchar_t wide[4096];
    return MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, 4096) ? _wfopen(wide, L"rb") : NULL;
}

static long allowed_cores(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

// macOS has no unnamed semaphores.
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t released;
    int is_held;
} Lock;

static Lock *allocate_lock(void) {
    Lock *lock = malloc(sizeof *lock);
    if (lock) *lock = (Lock){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    return lock;
}

static int acquire(Lock *lock, int waits) {
    pthread_mutex_lock(&lock->mutex);
    while (lock->is_held) pthread_cond_wait(&lock->released, &lock->mutex);
    lock->is_held = 1;
    return !pthread_mutex_unlock(&lock->mutex);
}

static void release(Lock *lock) {
    pthread_mutex_lock(&lock->mutex);
    lock->is_held = 0;
    pthread_mutex_unlock(&lock->mutex);
    pthread_cond_signal(&lock->released);
}

static int give_way(void) { return sched_yield(); }

// A worker blocks every signal, so that the program's own threads get them.
static int start_thread(void (*serve)(void *), void *thread) {
    sigset_t all, earlier;
    pthread_t started;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    int status = pthread_create(&started, NULL, (void *(*)(void *))serve, thread);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    return status ? -1 : 0;
}

// The library stays loaded by a linker's flag on Linux, and on macOS because it has a thread-local variable.
static void stay_loaded_and_handle_forks(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

static FILE *open_for_reading(const char *path) { return fopen(path, "rb"); }

static long allowed_cores(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

#endif

#ifdef __linux__

// Returns a number from a file that begins with one or two, or 0.
static long number_in(const char *path, int position) {
    long numbers[2] = {0, 0};
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld", numbers, numbers + 1);
    fclose(file);
    return position < count ? numbers[position] : 0;
}

// Counts the allowed ones among the performance cores, which Intel's hybrid processors list as in "0-7,16".
static long listed_cores(const cpu_set_t *allowed) {
    long count = 0;
    FILE *file = fopen("/sys/devices/cpu_core/cpus", "r");
    if (!file) return 0;
    for (int first, last, read; (read = fscanf(file, "%d-%d", &first, &last)) > 0; fgetc(file))
        for (int core = first; core <= (read == 2 ? last : first); core++) count += !!CPU_ISSET(core, allowed);
    fclose(file);
    return count;
}

// Counts the cores that are no little ones, where Linux tells them apart.
static long big_cores(void) {
    long capacities[CPU_SETSIZE], cores = 0, largest = 0, big = 0;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return allowed_cores();
    if ((big = listed_cores(&allowed))) return big;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        char path[64];
        if (!CPU_ISSET(core, &allowed)) continue;
        sprintf(path, "/sys/devices/system/cpu/cpu%d/cpu_capacity", core);
        long capacity = capacities[cores++] = number_in(path, 0);
        largest = capacity > largest ? capacity : largest;
    }
    while (cores--) big += 10 * capacities[cores] >= 6 * largest;
    return big;
}

// The big cores, within a container's quota in either version of the control groups.
static long useful_cores(void) {
    long allowed = number_in("/sys/fs/cgroup/cpu.max", 0), period = number_in("/sys/fs/cgroup/cpu.max", 1);
    if (allowed <= 0) {
        allowed = number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", 0);
        period = number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", 0);
    }
    return allowed > 0 && period > 0 ? least(big_cores(), (allowed + period - 1) / period) : big_cores();
}

#elif defined(__APPLE__)

#include <sys/sysctl.h>

static int read_level(int level, const char *field, void *value, size_t size) {
    char name[48];
    snprintf(name, sizeof name, "hw.perflevel%d.%s", level, field);
    return sysctlbyname(name, value, &size, NULL, 0) == 0;
}

// Level 0 has the fastest cores, but a later one may be fast too.
static long useful_cores(void) {
    long total = 0;
    int count = 0;
    for (int level = 0; read_level(level, "logicalcpu", &count, sizeof count); level++) {
        char kind[64] = "";
        read_level(level, "name", kind, sizeof kind - 1);
        if (level == 0 || strcmp(kind, "Performance") == 0) total += count;
    }
    return total > 0 ? total : allowed_cores();
}

#else

// Counts the cores of the highest efficiency class, which despite its name is the fastest.
static long useful_cores(void) {
    ULONG size = 0;
    long count = 0, highest = 0;
    GetSystemCpuSetInformation(NULL, 0, &size, NULL, 0);
    char *records = malloc(size);
    if (!records || !GetSystemCpuSetInformation((void *)records, size, &size, NULL, 0)) size = 0;
    for (ULONG start = 0; start < size;) {
        SYSTEM_CPU_SET_INFORMATION *record = (void *)(records + start);
        start += record->Size;
        if (record->Type != CpuSetInformation) continue;
        if (record->CpuSet.EfficiencyClass > highest) highest = record->CpuSet.EfficiencyClass, count = 0;
        count += record->CpuSet.EfficiencyClass == highest;
    }
    free(records);
    return count ? count : allowed_cores();
}

#endif
