// Embeds one sequence of token ids with a BERT-like model that was exported under the name `model`.
//
//     supple compile model.onnx -o model.o
//     cc embed.c model.o -I. -pthread -lm -o embed
//     ./embed 101 7592 2088 102
//
// It prints the first output's vector for each token, one to a line.

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { MAX_TOKENS = 512 };

int main(int argc, char **argv) {
    int64_t shape[2] = {1, argc - 1};
    if (shape[1] < 1 || shape[1] > MAX_TOKENS) {
        fprintf(stderr, "usage: %s ID... (1 to %d token ids)\n", argv[0], MAX_TOKENS);
        return 2;
    }
    static int64_t ids[MAX_TOKENS], mask[MAX_TOKENS], segments[MAX_TOKENS];
    for (int token = 0; token < shape[1]; token++) {
        ids[token] = strtoll(argv[token + 1], NULL, 10);
        mask[token] = 1;
    }

    int64_t strides[2] = {shape[1], 1};
    int64_t *data[3] = {ids, mask, segments};
    DLTensor inputs[3];
    for (int i = 0; i < 3; i++) {
        inputs[i] = (DLTensor){
            .data = data[i], .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1},
            .shape = shape, .strides = strides};
    }

    model_session *session = model_create();
    DLManagedTensor *outputs[model_output_count];
    if (model_run(session, inputs, 3, outputs, model_output_count) != SUPPLE_OK) {
        fprintf(stderr, "error: %s\n", model_last_error(session));
        model_destroy(session);
        return 1;
    }

    const DLTensor *states = &outputs[0]->dl_tensor;
    const float *values = states->data;
    int64_t width = states->shape[2];
    for (int64_t i = 0; i < states->shape[1] * width; i++) {
        printf("%.9g%c", values[i], (i + 1) % width ? ' ' : '\n');
    }

    for (int i = 0; i < model_output_count; i++) {
        outputs[i]->deleter(outputs[i]);
    }
    model_destroy(session);
    return 0;
}
