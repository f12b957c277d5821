// Runs one launch of `kernel` through the native runner and its pool, with POSIX threads in place of CPython's.
//
// The file that it is given holds, in 64-bit words: the counts of work, pointers and integers, then each pointer as
// an offset into the file, then the integers. The arrays follow, and are changed in place.

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { THREADS = 3, POOL_WORDS = 16, THREAD_WORDS = 32, HEADER_WORDS = 8, MOST_ARGUMENTS = 32, SPINS = 50 };
enum { ODD_MODE = 1 << 24 | 3 << 22 };

void kernel(int64_t begin, int64_t end, void *arguments);
int run(void *table, void *stream, void *buffers);

static _Alignas(128) int64_t pool[POOL_WORDS + THREAD_WORDS * THREADS];
static int64_t counts[2] = {THREADS, 0};

static int sleep_on(sem_t *lock, int waits) { return sem_wait(lock); }

static sem_t *new_lock(void) {
    sem_t *lock = malloc(sizeof(sem_t));
    if (sem_init(lock, 0, 1)) exit(1);
    return lock;
}

static int start(void *(*serve)(void *), void *record) {
    pthread_t thread;
    if (pthread_create(&thread, 0, serve, record)) exit(1);
    return 0;
}

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDWR);
    int64_t *words = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (words == MAP_FAILED || words[1] + words[2] > MOST_ARGUMENTS) return 1;

    // The table has one launch, whose arrays all lie in buffer 0, which is the file.
    int64_t work = words[0], threads = work < THREADS ? work : THREADS;
    int64_t table[HEADER_WORDS + 2 * MOST_ARGUMENTS] = {(int64_t)pool, 1, (int64_t)kernel, work, threads, 8, words[1], words[2]};
    int64_t *next = table + HEADER_WORDS;
    for (int i = 0; i < words[1] + words[2]; i++) {
        if (i < words[1]) *next++ = 0;
        *next++ = words[3 + i];
    }

    // Flushing to zero and rounding towards zero, which the workers inherit, must reach no kernel.
    __builtin_aarch64_set_fpcr(ODD_MODE);
    pool[1] = (int64_t)sleep_on, pool[2] = (int64_t)sem_post, pool[3] = (int64_t)sched_yield, pool[4] = SPINS;
    pool[5] = (int64_t)start, pool[6] = (int64_t)new_lock, pool[7] = (int64_t)counts;
    return run(table, 0, &words) || pool[8] != threads - 1 || __builtin_aarch64_get_fpcr() != ODD_MODE;
}
