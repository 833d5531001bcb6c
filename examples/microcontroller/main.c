/* Checks the model, and diagnoses each window of a file of int16 samples with interleaved channels.
   On a board, the windows would come from the converter's DMA buffer. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static union {
    float for_self_test[MODEL_CHANNELS * MODEL_WINDOW];
    int16_t channels[MODEL_CHANNELS][MODEL_WINDOW];
} samples;
static float scratch[MODEL_SCRATCH_BYTES / sizeof(float)] __attribute__((aligned(64)));

static int read_window(FILE *file) {
    for (int index = 0; index < MODEL_WINDOW; index++)
        for (int channel = 0; channel < MODEL_CHANNELS; channel++)
            if (!fread(&samples.channels[channel][index], sizeof(int16_t), 1, file)) return 0;
    return 1;
}

int main(void) {
    int failed = model_self_test(samples.for_self_test, scratch);
    printf("self-test: %s\n", failed ? "FAILED" : "passed");
    FILE *file = fopen("samples.raw", "rb");
    if (failed || !file) return EXIT_FAILURE;

    /* This example's sensors have one channel each, and 32768 ADC counts are one unit of the calibration set. */
    const int16_t *sensors[MODEL_SENSORS];
    float scales[MODEL_CHANNELS];
    for (int sensor = 0; sensor < MODEL_SENSORS; sensor++) sensors[sensor] = samples.channels[sensor];
    for (int channel = 0; channel < MODEL_CHANNELS; channel++) scales[channel] = 1.0f / 32768;

    while (read_window(file)) {
        int mode;
        model_result result = model_int16_predict(sensors, scales, scratch, &mode);
        if (result.status == MODEL_NO_SIGNAL) {
            puts("no signal");
        } else {
            const char *label = result.status == MODEL_DIAGNOSED ? model_classes[result.label] : "unfamiliar";
            printf("%s (%s, novelty %.2f)\n", label, model_modes[mode], (double)result.novelty);
        }
    }
    return EXIT_SUCCESS;
}
