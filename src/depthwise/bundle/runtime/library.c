// A bundle's C interface. It is compiled for the architecture's baseline, so that any processor can be told what it
// lacks. Export renames whatever begins with "net_", and writes tables.h.

#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define NET_EXPORTED __declspec(dllexport)
#else
#define NET_EXPORTED __attribute__((visibility("default")))
#endif

#include "interface.h"
#include "processor.h"
#include "system.h"

// The buffers that the table of launches refers to.
enum { WORKSPACE, WEIGHTS, ALIGNMENT = 64 };

typedef struct {
    net_tensor tensor;
    int buffer;
    size_t offset;
} Port;

// A part of the workspace that lasts from call to call, and where its first values lie among the weights.
typedef struct {
    size_t offset, initial, bytes;
} State;

// The records of pool.ll and cpu_runner.ll.
typedef struct {
    int64_t busy;
    int (*sleep)(Lock *, int);
    void (*wake)(Lock *);
    int (*yield)(void);
    int64_t spins;
    int (*start_thread)(void (*)(void *), void *);
    Lock *(*allocate_lock)(void);
    const int64_t *counts;
} Pool;

typedef struct {
    int64_t size;
    void *parallel, *thread_number;
} Team;

int run(const int64_t *table, const Team *team, void *const *buffers);

#include "tables.h"

struct net_model {
    void *weights;
    // A call takes the workspace, and leaves NULL here meanwhile. No lock is held, so a fork may come at any time.
    _Atomic(void *) workspace;
    atomic_int threads;
};

static _Thread_local char message[1024];

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return 1;
}

// Gives the pool no workers, which is also all that a forked child has.
static void empty_pool(void) {
    static const int64_t counts[2] = {1, 0};
    memset(&pool, 0, sizeof pool);
    pool.header = (Pool){0, acquire, release, give_way, SPINS, start_thread, allocate_lock, counts};
}

__attribute__((constructor)) static void start_library(void) {
    empty_pool();
    stay_loaded_and_handle_forks(empty_pool);
}

static void *zeroed(size_t bytes) { return calloc(1, bytes + 2 * ALIGNMENT); }

static char *aligned(void *block) { return (char *)block + (-(uintptr_t)block & (ALIGNMENT - 1)); }

static int check_processor(void) {
    char missing[256] = "";
    for (const Feature *feature = features; feature->name; feature++)
        if (!is_present(feature)) strcat(strcat(missing, *missing ? ", " : ""), feature->name);
    if (!*missing) return 0;
    return fail("this bundle is for %s, and this processor lacks %s; export it again on this machine, or with "
                "--target %s", TARGET, missing, PLAINEST_TARGET);
}

// Fletcher's checksum in 64-bit words, which takes far less time than reading them did.
static int is_intact(const uint64_t *words) {
    uint64_t sum = 0, sum_of_sums = 0;
    for (size_t index = 0; index < WEIGHT_BYTES / 8; index++) sum_of_sums += sum += words[index];
    return sum == WEIGHT_SUM && sum_of_sums == WEIGHT_SUM_OF_SUMS;
}

static int read_weights(const char *folder, char *weights) {
    char path[4096];
    if (snprintf(path, sizeof path, "%s/%s", *folder ? folder : ".", WEIGHT_FILE) >= (int)sizeof path)
        return fail("the folder's path is too long: %.200s...", folder);
    FILE *file = open_for_reading(path);
    if (!file) return fail("%.800s cannot be read: %s", path, strerror(errno));
    int is_whole = fread(weights, 1, WEIGHT_BYTES, file) == WEIGHT_BYTES && fgetc(file) == EOF;
    fclose(file);
    if (is_whole && is_intact((uint64_t *)weights)) return 0;
    return fail("%.800s is damaged, or belongs to another export; copy the whole bundle again", path);
}

static void clear_state(net_model *model, void *workspace) {
    for (const State *state = states; state->bytes; state++)
        memcpy(aligned(workspace) + state->offset, aligned(model->weights) + state->initial, state->bytes);
}

static void *take_workspace(net_model *model) {
    void *workspace = atomic_exchange(&model->workspace, NULL);
    if (workspace) return workspace;
    if (states->bytes)
        fail("another thread is using this streaming model; open one model for each stream");
    else if (!(workspace = zeroed(WORKSPACE_BYTES)))
        fail("there is no memory for a workspace of %zu bytes", WORKSPACE_BYTES);
    return workspace;
}

static void give_back(net_model *model, void *workspace) { free(atomic_exchange(&model->workspace, workspace)); }

static int check_buffers(const char *kind, const Port *ports, int wanted, const net_buffer *given, int count) {
    if (count != wanted) return fail("%s_count is %d, and the model has %d", kind, count, wanted);
    for (int index = 0; index < count; index++) {
        const net_tensor *tensor = &ports[index].tensor;
        if (!given || (!given[index].data && tensor->bytes)) return fail("%s '%.200s' is NULL", kind, tensor->name);
        if (given[index].bytes == tensor->bytes) continue;
        char shape[256] = "";
        for (int axis = 0; axis < tensor->rank; axis++)
            sprintf(strchr(shape, 0), axis ? ", %lld" : "%lld", (long long)tensor->shape[axis]);
        return fail("%s '%.200s' has %zu bytes, and needs %zu, for %s of shape (%s)", kind, tensor->name,
                    given[index].bytes, tensor->bytes, tensor->dtype, shape);
    }
    return 0;
}

static int check_is_open(const net_model *model) { return model ? 0 : fail("the model is NULL; open it first"); }

const net_tensor *net_input(int index) { return index >= 0 && index < NET_INPUTS ? &sources[index].tensor : NULL; }

const net_tensor *net_output(int index) { return index >= 0 && index < NET_OUTPUTS ? &results[index].tensor : NULL; }

int net_open(const char *folder, net_model **opened) {
    if (opened) *opened = NULL;
    if (!opened || !folder) return fail("the folder, or the place for the model, is NULL");
    if (check_processor()) return 1;
    net_model *model = calloc(1, sizeof *model);
    if (!model || !(model->weights = zeroed(WEIGHT_BYTES)) || !(model->workspace = zeroed(WORKSPACE_BYTES))) {
        net_close(model);
        return fail("there is no memory for the model's %zu bytes", WEIGHT_BYTES + WORKSPACE_BYTES);
    }
    if (read_weights(folder, aligned(model->weights)) || net_set_threads(model, 0)) {
        net_close(model);
        return 1;
    }
    clear_state(model, model->workspace);
    *opened = model;
    return 0;
}

int net_run(net_model *model, const net_buffer *inputs, int input_count, const net_buffer *outputs, int output_count) {
    if (check_is_open(model) || check_buffers("input", sources, NET_INPUTS, inputs, input_count) ||
        check_buffers("output", results, NET_OUTPUTS, outputs, output_count))
        return 1;
    void *workspace = take_workspace(model);
    if (!workspace) return 1;
    char *buffers[] = {[WORKSPACE] = aligned(workspace), [WEIGHTS] = aligned(model->weights)};
    for (int index = 0; index < NET_INPUTS; index++)
        memcpy(buffers[WORKSPACE] + sources[index].offset, inputs[index].data, inputs[index].bytes);
    run(launches, &(Team){model->threads}, (void **)buffers);
    for (int index = 0; index < NET_OUTPUTS; index++)
        memcpy(outputs[index].data, buffers[results[index].buffer] + results[index].offset, outputs[index].bytes);
    give_back(model, workspace);
    return 0;
}

int net_reset(net_model *model) {
    void *workspace = check_is_open(model) ? NULL : take_workspace(model);
    if (!workspace) return 1;
    clear_state(model, workspace);
    give_back(model, workspace);
    return 0;
}

int net_set_threads(net_model *model, int count) {
    if (check_is_open(model)) return 1;
    if (count < 0) return fail("count is %d; give at least 1 thread, or 0 for the default", count);
    const char *text = count ? NULL : getenv("DEPTHWISE_NUM_THREADS");
    long wanted = count;
    if (text && text[strspn(text, " ")]) {
        char *rest;
        if ((wanted = strtol(text, &rest, 10)) < 1 || rest[strspn(rest, " ")])
            return fail("DEPTHWISE_NUM_THREADS is '%.100s'; set it to a positive integer, or unset it", text);
    }
    model->threads = (int)least(least(wanted ? wanted : useful_cores(), allowed_cores()), MOST_THREADS);
    return 0;
}

int net_get_threads(const net_model *model) { return model ? model->threads : 0; }

void net_close(net_model *model) {
    if (!model) return;
    free(model->weights);
    free(model->workspace);
    free(model);
}

const char *net_error(void) { return message; }

const char *net_identity(void) { return NET_IDENTITY; }
