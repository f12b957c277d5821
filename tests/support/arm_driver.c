// Runs one launch of `kernel` on the thread pool, with POSIX threads in place of CPython's.
//
// The file that it is given holds, in 64-bit words: the counts of work, pointers and integers, then each pointer as
// an offset into the file, then the integers. The arrays follow, and are changed in place.

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { THREADS = 3, POOL_WORDS = 16, THREAD_WORDS = 32, JOB_WORDS = 4, MOST_ARGUMENTS = 32, SPINS = 50 };
enum { ODD_MODE = 1 << 24 | 3 << 22 };

void kernel(int64_t begin, int64_t end, void *arguments);
void run(void *pool, void *job);
void *serve(void *thread);

static _Alignas(128) int64_t pool[POOL_WORDS + THREAD_WORDS * THREADS];
static sem_t locks[THREADS];

static int sleep_on(sem_t *lock, int waits) { return sem_wait(lock); }

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDWR);
    int64_t *words = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (words == MAP_FAILED || words[1] + words[2] > MOST_ARGUMENTS) return 1;

    int64_t work = words[0], job[JOB_WORDS + MOST_ARGUMENTS] = {(int64_t)kernel, work, THREADS, work / 8 + 1};
    for (int i = 0; i < words[1] + words[2]; i++) {
        job[JOB_WORDS + i] = words[3 + i] + (i < words[1] ? (int64_t)words : 0);
    }

    // Flushing to zero and rounding towards zero, which the workers inherit, must reach no kernel.
    __builtin_aarch64_set_fpcr(ODD_MODE);
    pool[1] = (int64_t)sleep_on, pool[2] = (int64_t)sem_post, pool[3] = (int64_t)sched_yield, pool[4] = SPINS;
    for (int i = 1; i < THREADS; i++) {
        int64_t *record = pool + POOL_WORDS + THREAD_WORDS * i;
        pthread_t thread;
        record[1] = (int64_t)&locks[i], record[2] = (int64_t)pool;
        if (sem_init(&locks[i], 0, 0) || pthread_create(&thread, 0, serve, record)) return 1;
    }
    run(pool, job);
    return __builtin_aarch64_get_fpcr() != ODD_MODE;
}
