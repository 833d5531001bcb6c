"""Renders NAME.h and its README."""

from string import Template

from edgediag.compiler.c.code import format_short_float
from edgediag.firmware import auxiliary
from edgediag.firmware.model import Firmware
from edgediag.firmware.names import make_identifiers, to_string_literal

_HEADER = Template("""/* A fault classifier in $precision, written by `edgediag export`. README.md explains its use. */
#ifndef ${NAME}_MODEL_H
#define ${NAME}_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_WINDOW $window  /* samples per channel */
$rate#define ${NAME}_SCRATCH_BYTES $scratch  /* aligned to 64; its content does not matter */
#define ${NAME}_CHANNELS $max_channels  /* the maximum over the modes */
#define ${NAME}_CLASSES $class_count
#define ${NAME}_SENSORS $sensor_count
#define ${NAME}_MODES $mode_count

enum { ${NAME}_DIAGNOSED, ${NAME}_UNFAMILIAR, ${NAME}_NO_SIGNAL };
$enums

typedef struct {
    int status;
    int label;         /* an index into ${name}_classes, or -1 unless diagnosed */
    int guess;         /* the likeliest class whatever the status, or -1 with no signal */
    float confidence;  /* the probability of the label, or 0 unless diagnosed */
    float novelty;     /* over 1 is unfamiliar; NaN with no signal, or if no novelty model or level limit applies */
    unsigned other_units;  /* bit n is set if the level of sensor n suggests other units than the calibration set's */
} ${name}_result;
$auxiliary_struct
extern const char *const ${name}_classes[];
extern const char *const ${name}_modes[];

/* Diagnose one window in one mode. `samples` holds the channels one after another, in the calibration set's units.
   `scales` has each channel's factor from 16-bit samples to those units. A dead sensor gives ${NAME}_NO_SIGNAL. */
$functions

/* Diagnose one window in the mode of the live sensors. `sensors` has each sensor's samples, or NULL if it is absent.
   `scales` has a value for each channel of every sensor. Unless it is NULL, `mode` receives the mode used, or -1. */
${name}_result ${name}_predict(const float *const *sensors, ${auxiliary_parameter}void *scratch, int *mode);
${name}_result ${name}_int16_predict(
    const int16_t *const *sensors, const float *scales, ${auxiliary_parameter}void *scratch, int *mode);

/* Return whether the ${NAME}_WINDOW samples of one channel saturate at their own maximum or minimum.
   The predict functions do not check that, since it takes another pass over the samples. */
int ${name}_is_clipped(const float *samples);
int ${name}_int16_is_clipped(const int16_t *samples);

/* Returns the mode that uses the most live sensors, or -1. Sensor n is live if bit n of `live` is set. */
int ${name}_choose_mode(unsigned live);

/* Returns the number of the bundle's probe windows that miss their stored logits, so 0 is a pass.
   It overwrites `samples`, which must hold ${NAME}_CHANNELS * ${NAME}_WINDOW floats. */
int ${name}_self_test(float *samples, void *scratch);

#ifdef __cplusplus
}
#endif
#endif
""")

_README = Template("""# $name

`$name.c` and `$name.h` are a fault classifier in $precision, written by `edgediag export`. Add both to your project.
They are C99, also compile as C++, and need only libm. They use no heap and keep no state, so calls with different
scratch memory may run at the same time.

```c
#include "$name.h"

static float samples[$channels * ${NAME}_WINDOW];  /* channel after channel */
static float scratch[${NAME}_SCRATCH_BYTES / 4] __attribute__((aligned(64)));

const char *diagnose($example_parameters) {
    ${name}_result result = ${name}_predict_$mode(samples, ${auxiliary_argument}scratch);
    return result.status == ${NAME}_DIAGNOSED ? ${name}_classes[result.label] : "no diagnosis";
}
```

- A window has $window samples per channel, at $rate. The code does not resample.
- Samples are in the units of the calibration set. The `${name}_int16_predict` functions take raw ADC values,
  with each channel's factor to those units.
- `${name}_predict` uses whichever sensors are live. `$name.h` describes every function.
- If `result.other_units` is not 0, a sensor's level is far outside the range below, so check its factor.
  `${name}_is_clipped` tells whether a channel saturates.
- Call `${name}_self_test` once on a new board or compiler. It returns 0 if the arithmetic is right.
- Build with `-O2` and with `-ffunction-sections -fdata-sections -Wl,--gc-sections`, which drop the modes that you
  do not call. Do not use `-ffast-math`, which removes the checks for dead sensors.

Each sensor's channels, with the standard deviations that they had in calibration:

```
$sensors
```
""")


def list_predict_functions(firmware: Firmware, name: str) -> list[tuple[str, str]]:
    """Return, per mode, the names of its C functions for float samples and for int16 samples."""
    modes = make_identifiers(mode.name for mode in firmware.modes)
    return [(f"{name}_predict_{mode}", f"{name}_int16_predict_{mode}") for mode in modes]


def render_header(firmware: Firmware, name: str) -> str:
    macro_prefix, rate = name.upper(), firmware.sample_rate
    auxiliary_parameter = auxiliary.render_parameter(firmware.auxiliary_inputs, name)
    names_by_enum = {
        "CLASS": firmware.classes,
        "SENSOR": [sensor.name for sensor in firmware.sensors],
        "MODE": [mode.name for mode in firmware.modes],
    }
    enums = (
        ",\n".join(f"    {macro_prefix}_{kind}_{member.upper()}" for member in make_identifiers(names))
        for kind, names in names_by_enum.items()
    )
    declarations = (
        f"{name}_result {float_function}(const float *samples, {auxiliary_parameter}void *scratch);\n"
        f"{name}_result {int16_function}"
        f"(const int16_t *samples, const float *scales, {auxiliary_parameter}void *scratch);"
        for float_function, int16_function in list_predict_functions(firmware, name)
    )
    return _HEADER.substitute(
        name=name,
        NAME=macro_prefix,
        precision=firmware.precision,
        window=firmware.window,
        rate=f"#define {macro_prefix}_SAMPLE_RATE {format_short_float(rate)}  /* in Hz */\n" if rate else "",
        scratch=-(-firmware.scratch_bytes // 64) * 64,
        max_channels=max(mode.channel_count for mode in firmware.modes),
        class_count=len(firmware.classes),
        sensor_count=len(firmware.sensors),
        mode_count=len(firmware.modes),
        enums="\n".join(f"enum {{\n{members}\n}};" for members in enums),
        functions="\n".join(declarations),
        auxiliary_struct=auxiliary.render_struct(firmware.auxiliary_inputs, name),
        auxiliary_parameter=auxiliary_parameter,
    )


def render_readme(firmware: Firmware, name: str) -> str:
    sensor_lines = (
        f"{to_string_literal(sensor.name)}: {', '.join(f'{low:.3g} to {high:.3g}' for low, high in sensor.levels)}"
        for sensor in firmware.sensors
    )
    return _README.substitute(
        name=name,
        NAME=name.upper(),
        precision=firmware.precision,
        window=firmware.window,
        rate=f"{firmware.sample_rate:g} Hz" if firmware.sample_rate else "the rate of the calibration set",
        channels=firmware.modes[0].channel_count,
        mode=make_identifiers([firmware.modes[0].name])[0],
        sensors="\n".join(sensor_lines),
        example_parameters=auxiliary.render_parameter(firmware.auxiliary_inputs, name).removesuffix(", ") or "void",
        auxiliary_argument=auxiliary.render_argument(firmware.auxiliary_inputs),
    )
