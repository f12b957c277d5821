// Uses a bundle named `net` as a C program would.
//
// Its arguments are the bundle's folder, a file with the inputs of one or more calls, and a file for their outputs.
// It prints the errors that misuse gives, and then how many threads a call may use.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

static void check(int status) {
    if (!status) return;
    fprintf(stderr, "%s\n", net_error());
    exit(3);
}

// The data start at an odd address, since the header promises that any will do.
static net_buffer buffer_for(const net_tensor *tensor) {
    net_buffer buffer = {(char *)malloc(tensor->bytes + 1) + 1, tensor->bytes};
    return buffer;
}

static int read_inputs(net_buffer *inputs, FILE *file) {
    for (int i = 0; i < NET_INPUTS; i++)
        if (fread(inputs[i].data, 1, inputs[i].bytes, file) != inputs[i].bytes) return 0;
    return 1;
}

int main(int argc, char **argv) {
    net_model *model;
    net_buffer inputs[NET_INPUTS], outputs[NET_OUTPUTS];
    if (argc != 4 || strcmp(net_identity(), NET_IDENTITY) || net_input(NET_INPUTS) || net_output(-1)) return 1;
    if (net_input(0)->bytes != NET_INPUT0_ELEMENTS * sizeof(net_input0_element)) return 1;
    check(net_open(argv[1], &model));
    for (int i = 0; i < NET_INPUTS; i++) inputs[i] = buffer_for(net_input(i));
    for (int i = 0; i < NET_OUTPUTS; i++) outputs[i] = buffer_for(net_output(i));

    FILE *given = fopen(argv[2], "rb"), *results = fopen(argv[3], "wb");
    while (read_inputs(inputs, given)) {
        check(net_run(model, inputs, NET_INPUTS, outputs, NET_OUTPUTS));
        for (int i = 0; i < NET_OUTPUTS; i++) fwrite(outputs[i].data, 1, outputs[i].bytes, results);
    }
    check(net_reset(model));

    if (net_run(NULL, inputs, NET_INPUTS, outputs, NET_OUTPUTS)) puts(net_error());
    if (net_run(model, inputs, NET_INPUTS, outputs, 0)) puts(net_error());
    inputs[0].bytes--;
    if (net_run(model, inputs, NET_INPUTS, outputs, NET_OUTPUTS)) puts(net_error());
    printf("%d\n", net_get_threads(model));
    net_close(model);
    return fclose(results);
}
