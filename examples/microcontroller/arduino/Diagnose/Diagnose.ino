// Export one sensor's mode into this sketch's directory:
//   edgediag export motor-edge --format c --mode vibration --out Diagnose
#include "model.h"

static const float UNITS_PER_COUNT = 16.0f / 32768;  // one ADC count of your sensor, in the calibration set's units
static int16_t samples[MODEL_WINDOW];
alignas(64) static float scratch[MODEL_SCRATCH_BYTES / sizeof(float)];

// Replace this with your sensor's FIFO or DMA. It must sample at the model's rate, which analogRead does not.
static void readWindow() {
    for (int16_t &sample : samples) sample = analogRead(A0);
}

void setup() { Serial.begin(115200); }

void loop() {
    readWindow();
    model_result result = model_int16_predict_vibration(samples, &UNITS_PER_COUNT, scratch);
    if (result.status == MODEL_DIAGNOSED) Serial.println(model_classes[result.label]);
    else Serial.println(result.status == MODEL_UNFAMILIAR ? "unfamiliar" : "no signal");
}
