/* @TITLE@
 *
 * Link with the library in this folder. A function that returns an int gives 0 if all went well, and otherwise
 * net_error() says what was wrong.
 *
 *     net_model *model;
 *     net_buffer in = {x, sizeof x}, out = {y, sizeof y};
 *     if (net_open("path/to/this/folder", &model) || net_run(model, &in, 1, &out, 1)) puts(net_error());
 *     net_close(model);
 */

#ifndef NET_BUNDLE_H
#define NET_BUNDLE_H

#include <stddef.h>
#include <stdint.h>

@DEFINITIONS@

#ifndef NET_EXPORTED
#define NET_EXPORTED extern
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct net_model net_model;

/* An input or output. Its elements are dense, and the last axis varies fastest. */
typedef struct {
    const char *name;
    const char *dtype; /* as NumPy spells it, such as "float32" or "uint8" */
    int rank;
    int64_t shape[8];
    size_t bytes;
    /* An 8-bit element stands for scale * (element - zero_point). The scale is 0 if the tensor is not quantized. */
    double scale;
    int zero_point;
} net_tensor;

/* The caller's memory for one tensor. It needs no alignment. */
typedef struct {
    void *data;
    size_t bytes;
} net_buffer;

/* Each of these describes one tensor, or returns NULL if there is none with that index. */
NET_EXPORTED const net_tensor *net_input(int index);
NET_EXPORTED const net_tensor *net_output(int index);

/* Checks the processor, and reads and checks the weights in the bundle's folder. On failure, *model is NULL. */
NET_EXPORTED int net_open(const char *folder, net_model **model);

/* Computes the outputs. Threads may call it at once, unless the model keeps state: each stream then opens its own. */
NET_EXPORTED int net_run(net_model *model, const net_buffer *inputs, int input_count, const net_buffer *outputs,
                         int output_count);

/* Returns a streaming model to the state that it had when it was opened. */
NET_EXPORTED int net_reset(net_model *model);

/* Sets the most threads that a call uses. 0 restores the default. No more are used than the process has cores. */
NET_EXPORTED int net_set_threads(net_model *model, int count);
NET_EXPORTED int net_get_threads(const net_model *model);

/* Frees a model that no thread is running. It accepts NULL. */
NET_EXPORTED void net_close(net_model *model);

/* Describes the calling thread's last failure. */
NET_EXPORTED const char *net_error(void);

/* Tells this export from any other. A program that was compiled with this header finds NET_IDENTITY. */
NET_EXPORTED const char *net_identity(void);

#ifdef __cplusplus
}
#endif

#endif
