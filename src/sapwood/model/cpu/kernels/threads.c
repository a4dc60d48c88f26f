// Shares a loop among threads, without ever waiting for one that has not begun.
//
// OpenMP ends each loop with a barrier for all threads. One that has lost its core to another process then holds
// up every loop, and a step has thousands. Here the caller works too, and helpers take what is left when they come.

#define _GNU_SOURCE  // for the affinity of threads
#include "threads.h"

#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum {
    LEAST_COST = 200000,  // of a piece of work, in multiplications: about as much as waking a thread
    SPIN_NANOSECONDS = 10000,
    THREAD_BITS = 10,
    MOST_THREADS = (1 << THREAD_BITS) - 1,
};

static struct {
    Work *work;
    const void *arguments;
    Size items;
    _Atomic Size least_piece;
    // The items that are left, and in the low bits how many threads may take part. They are in one word so that
    // a late helper cannot take the items of one loop by the rules of another.
    _Atomic Size offer;
    _Atomic Size unfinished;
} loop;

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER;  // held by the one whose loop it is
static pthread_mutex_t sleepers = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t offered = PTHREAD_COND_INITIALIZER;
static pthread_t helper_threads[MOST_THREADS];
static int helpers;
static int avoided_core;

static int threads_of(Size offer) { return offer & MOST_THREADS; }
static bool has_work_for(Size offer, int thread) { return offer >> THREAD_BITS && thread < threads_of(offer); }

static void take_pieces(int thread) {
    for (Size offer = loop.offer; has_work_for(offer, thread); offer = loop.offer) {
        // Pieces get smaller towards the end, so that threads of any speed finish together.
        Size left = offer >> THREAD_BITS;
        Size piece = MIN(left, MAX(loop.least_piece, left / (2 * threads_of(offer))));
        if (!atomic_compare_exchange_weak(&loop.offer, &offer, offer - (piece << THREAD_BITS))) continue;
        Size first = loop.items - left;
        loop.work(loop.arguments, first, first + piece, thread);
        loop.unfinished -= piece;
    }
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void wait_for_work(int thread) {
    // The next loop often follows at once.
    for (int64_t since = nanoseconds(); nanoseconds() - since < SPIN_NANOSECONDS;)
        if (has_work_for(loop.offer, thread)) return;
    pthread_mutex_lock(&sleepers);
    while (!has_work_for(loop.offer, thread)) pthread_cond_wait(&offered, &sleepers);
    pthread_mutex_unlock(&sleepers);
}

static void *help(void *number) {
    int thread = (intptr_t)number;
    for (;;) {
        wait_for_work(thread);
        take_pieces(thread);
    }
    return NULL;
}

static void start_helpers(int count) {
    for (; helpers < count; helpers++) {
        if (pthread_create(&helper_threads[helpers], NULL, help, (void *)(intptr_t)(helpers + 1))) return;
        avoided_core = -1;
    }
}

#ifdef __linux__
// Under OMP_PROC_BIND, each of torch's threads is bound to a core, and only together do they show the process's.
static void add_cores_of_all_threads(cpu_set_t *cores) {
    DIR *threads = opendir("/proc/self/task");
    if (!threads) return;
    for (struct dirent *entry; (entry = readdir(threads));) {
        cpu_set_t theirs;
        if (!sched_getaffinity(atoi(entry->d_name), sizeof theirs, &theirs)) CPU_OR(cores, cores, &theirs);
    }
    closedir(threads);
}

// When no core is idle, Linux wakes a helper on its caller's, where it can only take turns with it.
static void keep_helpers_off_this_core(void) {
    int core = sched_getcpu();
    cpu_set_t cores;
    if (core == avoided_core || sched_getaffinity(0, sizeof cores, &cores)) return;
    if (CPU_COUNT(&cores) <= helpers) add_cores_of_all_threads(&cores);
    CPU_CLR(core, &cores);
    if (CPU_COUNT(&cores) >= helpers) avoided_core = core;  // else look again, as torch starts its threads late
    for (int index = 0; index < helpers; index++) pthread_setaffinity_np(helper_threads[index], sizeof cores, &cores);
}
#else
static void keep_helpers_off_this_core(void) {}
#endif

// A forked process has none of the helpers, and one of them may have held a lock.
static void forget_helpers(void) {
    helpers = 0;
    loop.offer = 0;
    pthread_mutex_init(&caller, NULL);
    pthread_mutex_init(&sleepers, NULL);
    pthread_cond_init(&offered, NULL);
}

__attribute__((constructor)) static void prepare_for_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

void share(Work *work, const void *arguments, Size items, Size cost, int threads) {
    Size least_piece = divide_up(LEAST_COST, MAX(1, cost));
    threads = MIN(MIN(threads, MOST_THREADS), divide_up(items, least_piece));
    // The helpers may be busy with the loop of another role's sampler.
    if (threads <= 1 || pthread_mutex_trylock(&caller)) {
        work(arguments, 0, items, 0);
        return;
    }

    start_helpers(threads - 1);
    keep_helpers_off_this_core();
    loop.work = work;
    loop.arguments = arguments;
    loop.items = items;
    loop.least_piece = least_piece;
    loop.unfinished = items;
    pthread_mutex_lock(&sleepers);
    loop.offer = items << THREAD_BITS | threads;
    pthread_mutex_unlock(&sleepers);
    pthread_cond_broadcast(&offered);

    take_pieces(0);
    while (loop.unfinished) sched_yield();  // in case the helper is waiting for this very core
    pthread_mutex_unlock(&caller);
}
