"""Renders NAME.c: each mode's network and verdict, the mode selection and the self-test.

The verdict is a rendering of `runtime/verdict.py`. Its check for clipping is a separate public function.
"""

from collections.abc import Sequence
from itertools import accumulate
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgediag.backends.native.backend import pack_gaussians
from edgediag.backends.records import MAX_NOVELTY
from edgediag.compiler.c.code import add_name_suffix, format_initializer, format_short_float, format_table
from edgediag.compiler.c.compact_novelty import COMPACT_SQUARED_NOVELTY, render_compact_tables
from edgediag.compiler.c.diagnosis import BEST_CLASS, HEALTHY_LEVELS, NORMAL_LEVELS, SQUARED_NOVELTY, render_diagnosis
from edgediag.compiler.c.helpers import prepend_helpers
from edgediag.compiler.c.machine import SCALAR
from edgediag.firmware import auxiliary
from edgediag.firmware.clipping import render_clipping_functions
from edgediag.firmware.header import list_predict_functions
from edgediag.firmware.model import Firmware, ModeModel
from edgediag.firmware.names import to_string_literal
from edgediag.runtime.health import MAX_SAMPLE_MAGNITUDE, compute_level_limits
from edgediag.runtime.models import PROBE_TOLERANCE
from edgediag.spec.sensors import compute_healthy_limits
from edgediag.storage.probes import PROBE_COUNT, PROBE_FREQUENCIES

_PREAMBLE = Template("""/* Written by `edgediag export`. See $name.h. */
#include "$name.h"

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Build this file without -ffast-math and -Ofast, or add -fno-fast-math. They remove its checks for dead sensors."
#endif
/* $reason */
#if defined(__clang__)
#pragma STDC FP_CONTRACT $clang
#pragma clang diagnostic ignored "-Wpass-failed"  /* Clang warns about each loop that it does not unroll */
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=$gcc")
#endif
""")
_FP_CONTRACTION = {
    "fp32": {"reason": "Fused multiply-adds halve the instruction count.", "clang": "ON", "gcc": "fast"},
    "int16": {
        "reason": "Without fused multiply-adds, results are bit-identical on any CPU.",
        "clang": "OFF",
        "gcc": "off",
    },
}

# No internal name may end like a public one (`_result`, `_modes`, ...), since the user chooses the public prefix.
_SHARED_CODE = Template("""
const char *const ${name}_classes[] = $classes;
const char *const ${name}_modes[] = $modes;

/* One channel of a window. `samples` are floats if `scale` is NULL, and int16 otherwise. */
typedef struct { const void *samples; const float *scale; } channel_input;

/* Below the inverse level `loud_bound`, a channel's samples may be out of range. Above `dead_bound`, it is dead. */
NOINLINE int is_dead(channel_input input, float inverse_level, float loud_bound, float dead_bound) {
    if (!(inverse_level <= dead_bound)) return 1;
    if (inverse_level > loud_bound) return 0;
    for (ptrdiff_t index = 0; index < ${NAME}_WINDOW; index++) {
        float sample = input.scale ? (float)((const int16_t *)input.samples)[index] * *input.scale
                                   : ((const float *)input.samples)[index];
        if (!(vabs(sample) < $max_sample)) return 1;
    }
    return 0;
}

static ${name}_result make_no_signal_verdict(void) {
    ${name}_result result = {${NAME}_NO_SIGNAL, -1, -1, 0.0f, NAN, 0};
    return result;
}

NOINLINE ${name}_result make_verdict(const float *logits, int guess, float novelty, unsigned other_units) {
    ${name}_result result = {
        ${NAME}_UNFAMILIAR, -1, guess, 0.0f, novelty > $max_novelty ? $max_novelty : novelty, other_units};
    if (!(novelty > 1.0f)) {
        float exp_sum = 0.0f;
        for (int index = 0; index < ${NAME}_CLASSES; index++) exp_sum += vexp(logits[index] - logits[guess]);
        result.status = ${NAME}_DIAGNOSED;
        result.label = guess;
        result.confidence = 1.0f / exp_sum;
    }
    return result;
}

/* Writes one channel of a probe window: a tone in SplitMix64 noise, with the standard deviation `level`.
   `phase_step` is the tone's cycles per sample times 2^32, and `counter` is the first sample's index in the noise. */
NOINLINE void make_probe(float *samples, uint32_t phase_step, uint64_t counter, float level) {
    float sum = 0.0f, squares = 0.0f;
    for (uint32_t index = 0; index < ${NAME}_WINDOW; index++) {
        uint64_t state = ++counter * 0x9E3779B97F4A7C15u;
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9u;
        state = (state ^ state >> 27) * 0x94D049BB133111EBu;
        uint32_t phase = index * phase_step + 0x40000000u;
        float x = ((float)(phase >> 31 ? 0u - phase : phase) - 1073741824.0f) * 1.46291808e-9f, sinc = 1.0f;
        for (int power = 13; power > 1; power -= 2) sinc = 1.0f - sinc * x * x / (float)(power * (power - 1));
        samples[index] = (float)(uint32_t)(state >> 40) / 8388608.0f - 1.0f + x * sinc;
        sum += samples[index];
        squares += samples[index] * samples[index];
    }
    level *= ${NAME}_WINDOW / vsqrt(squares * ${NAME}_WINDOW - sum * sum);
    for (ptrdiff_t index = 0; index < ${NAME}_WINDOW; index++) samples[index] *= level;
}

$phase_steps
$auxiliary_code""")

_MODE_CODE = Template("""
/* Returns the verdict on the network's outputs in `scratch`, and clears the bits of dead sensors in `live`. */
static ${name}_result compute_verdict(const channel_input *inputs, const float *scratch, unsigned *live) {
    unsigned dead = 0, other_units = 0;
    if (!has_normal_levels(scratch, level_bounds))
        for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
            float inverse_level = scratch[INVERSE_LEVELS_OFFSET + channel];
            const float *bounds = level_bounds + 2 * channel;
            unsigned sensor_bit = 1u << channel_sensors[channel];
            if (is_dead(inputs[channel], inverse_level, bounds[0], dead_bounds[channel])) dead |= sensor_bit;
            else if (inverse_level < bounds[0] || inverse_level > bounds[1]) other_units |= sensor_bit;
        }
    *live &= ~dead;
    int guess = find_best_class(scratch);
    if (dead || guess < 0) return make_no_signal_verdict();
    float novelty = $novelty;$check_healthy_levels
    return make_verdict(scratch + LOGITS_OFFSET, guess, novelty, other_units);
}

static ${name}_result diagnose_float(const float *const *sensors, ${auxiliary_parameter}void *scratch, unsigned *live) {
    const float *samples[CHANNELS];
    channel_input inputs[CHANNELS];
    for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
        inputs[channel].samples = samples[channel] = sensors[channel_sensors[channel]] + channel_offsets[channel];
        inputs[channel].scale = NULL;
    }$write_auxiliary
    network(samples, network_weights, (float *)scratch);
    return compute_verdict(inputs, (const float *)scratch, live);
}

/* `scales` has a factor for each channel of this mode. */
static ${name}_result diagnose_int16(
    const int16_t *const *sensors, const float *scales, ${auxiliary_parameter}void *scratch, unsigned *live) {
    const int16_t *samples[CHANNELS];
    channel_input inputs[CHANNELS];
    for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
        inputs[channel].samples = samples[channel] = sensors[channel_sensors[channel]] + channel_offsets[channel];
        inputs[channel].scale = scales + channel;
    }$write_auxiliary
    network_of_int16(samples, scales, network_weights, (float *)scratch);
    return compute_verdict(inputs, (const float *)scratch, live);
}

${name}_result $float_function(const float *samples, ${auxiliary_parameter}void *scratch) {
    const float *sensors[] = $sensor_pointers;
    unsigned live = 0;
    return diagnose_float(sensors, ${auxiliary_argument}scratch, &live);
}

${name}_result $int16_function(const int16_t *samples, const float *scales, ${auxiliary_parameter}void *scratch) {
    const int16_t *sensors[] = $sensor_pointers;
    unsigned live = 0;
    return diagnose_int16(sensors, scales, ${auxiliary_argument}scratch, &live);
}

static int count_failed_probes(float *window, float *scratch) {
    const float *samples[CHANNELS];
    int failure_count = 0;
    for (ptrdiff_t probe = 0; probe < $probe_count; probe++) {
        for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
            uint64_t counter = (uint64_t)(probe * CHANNELS + channel) * WINDOW;
            make_probe(window + channel * WINDOW, probe_phase_steps[probe], counter, probe_levels[channel]);
            samples[channel] = window + channel * WINDOW;
        }$write_probe_auxiliary
        network(samples, network_weights, scratch);
        int matches = 1;
        for (ptrdiff_t index = 0; index < CLASSES; index++)
            matches &= vabs(scratch[LOGITS_OFFSET + index] - probe_logits[probe * CLASSES + index]) <= $tolerance;
        failure_count += !matches;
    }
    return failure_count;
}
""")
_CHECK_HEALTHY_LEVELS = """
    if (guess == {class_index}) novelty = apply_healthy_bounds(scratch, healthy_bounds, novelty);"""
_WRITE_AUXILIARY = """
    if (!write_auxiliary_values(auxiliary, auxiliary_offsets, (float *)scratch)) return make_no_signal_verdict();"""
_WRITE_PROBE_AUXILIARY = """
        write_auxiliary_values(&probe_auxiliary_values, auxiliary_offsets, scratch);"""

_DISPATCH_CODE = Template("""
$mode_sensor_masks
$all_channel_sensors

int ${name}_choose_mode(unsigned live) {
    for (int mode = 0; mode < ${NAME}_MODES; mode++)
        if (!(mode_sensor_masks[mode] & ~live)) return mode;
    return -1;
}
$predict_functions
int ${name}_self_test(float *samples, void *scratch) {
    return $failure_count;
}
""")

_PREDICT_FUNCTION = Template("""
${name}_result ${name}_$function(
    const $sample_type *const *sensors, ${scales_parameter}${auxiliary_parameter}void *scratch, int *mode) {
    ${name}_result result = make_no_signal_verdict();
    unsigned live = 0, previous_live;
    int mode_index;
    for (int sensor = 0; sensor < ${NAME}_SENSORS; sensor++) live |= (unsigned)(sensors[sensor] != NULL) << sensor;
    do {
        mode_index = ${name}_choose_mode(previous_live = live);$select_scales
        switch (mode_index) {
$cases
        default: break;
        }
    } while (live != previous_live);
    if (mode) *mode = result.status == ${NAME}_NO_SIGNAL ? -1 : mode_index;
    return result;
}
""")
_SELECT_SCALES = Template("""
        float mode_scales[${NAME}_CHANNELS] = {0};
        for (size_t channel = 0, count = 0; mode_index >= 0 && channel < sizeof all_channel_sensors; channel++)
            if (mode_sensor_masks[mode_index] >> all_channel_sensors[channel] & 1)
                mode_scales[count++] = scales[channel];""")


def render_source(firmware: Firmware, name: str) -> str:
    """Return the text of NAME.c. `name` is the prefix of its public symbols."""
    substitutions = {
        "name": name,
        "NAME": name.upper(),
        "auxiliary_parameter": auxiliary.render_parameter(firmware.auxiliary_inputs, name),
        "auxiliary_argument": auxiliary.render_argument(firmware.auxiliary_inputs),
    }
    shared_code = _SHARED_CODE.substitute(
        substitutions,
        classes=_render_string_array(firmware.classes),
        modes=_render_string_array([mode.name for mode in firmware.modes]),
        max_sample=format_short_float(MAX_SAMPLE_MAGNITUDE),
        max_novelty=format_short_float(MAX_NOVELTY),
        phase_steps=format_table("probe_phase_steps", np.rint(PROBE_FREQUENCIES * 2**32).astype(np.uint32)),
        auxiliary_code=auxiliary.render_writer(firmware.auxiliary_inputs, name)
        + auxiliary.render_probe_values(firmware.auxiliary_inputs, name, "probe_auxiliary_values"),
    )
    function_names = list_predict_functions(firmware, name)
    mode_code = (
        f"\n/* Mode {index} of {name}_modes */\n\n"
        + add_name_suffix(_render_mode(firmware, mode, substitutions, function_names[index]), f"_{index}")
        for index, mode in enumerate(firmware.modes)
    )
    public_code = _render_dispatch(firmware, substitutions) + render_clipping_functions(name, firmware.window)
    code = prepend_helpers("".join([shared_code, *mode_code, public_code]), SCALAR)
    return _PREAMBLE.substitute(substitutions | _FP_CONTRACTION[firmware.precision]) + code


def _render_string_array(texts: Sequence[str]) -> str:
    return "{\n" + "".join(f"    {to_string_literal(text)},\n" for text in texts) + "}"


def _render_mode(
    firmware: Firmware, mode: ModeModel, substitutions: dict[str, str], function_names: tuple[str, str]
) -> str:
    """Return the tables, the network and the predict functions of `mode`, without the mode's suffix."""
    network, window, sensor_names = mode.network, firmware.window, [sensor.name for sensor in firmware.sensors]
    limits = [limit for sensor in mode.sensors for limit in compute_level_limits(sensor, firmware.ignores_gain)]
    channels = [
        (sensor_names.index(sensor.name), channel * window)
        for sensor in mode.sensors
        for channel in range(len(sensor.levels))
    ]
    level_bounds = [
        (1 / limit.loud, 1 / limit.quiet) if limit else (1 / MAX_SAMPLE_MAGNITUDE, np.inf) for limit in limits
    ]
    tables: dict[str, NDArray[Any]] = {
        "network_weights": network.weights,
        "level_bounds": np.array(level_bounds, np.float32),
        "dead_bounds": np.array([1 / limit.dead if limit else np.inf for limit in limits], np.float32),
        "channel_sensors": np.array([sensor_index for sensor_index, _ in channels], np.uint8),
        "channel_offsets": np.array([offset for _, offset in channels], np.int32),
        "probe_levels": np.array([sum(pair) / 2 for sensor in mode.sensors for pair in sensor.levels], np.float32),
        "probe_logits": np.array(mode.probe_logits, np.float32),
    }
    if auxiliary_offsets := [network.auxiliary_inputs.get(spec.name, -1) for spec in firmware.auxiliary_inputs]:
        tables["auxiliary_offsets"] = np.array(auxiliary_offsets, np.int32)
    fragments, novelty_expression = [NORMAL_LEVELS, BEST_CLASS], "NAN"
    if mode.novelty:
        first_gaussians = np.searchsorted(mode.novelty.classes, np.arange(len(firmware.classes) + 1))
        tables["first_gaussians"] = first_gaussians.astype(np.int32)
        if firmware.precision == "int16":
            fragments += [render_compact_tables(mode.novelty), COMPACT_SQUARED_NOVELTY]
            novelty_expression = "vsqrt(compute_squared_novelty(scratch, guess))"
        else:
            tables["packed_gaussians"] = pack_gaussians(mode.novelty, SCALAR.lanes)
            fragments.append(SQUARED_NOVELTY)
            novelty_expression = "vsqrt(compute_squared_novelty(scratch, guess, first_gaussians, packed_gaussians))"
    check_healthy_levels = ""
    if healthy_limits := compute_healthy_limits(mode.sensors, firmware.classes, firmware.healthy):
        tables["healthy_bounds"] = healthy_limits.compute_inverse_bounds()
        fragments.append(HEALTHY_LEVELS)
        check_healthy_levels = _CHECK_HEALTHY_LEVELS.format(class_index=healthy_limits.class_index)
    sensor_offsets = _compute_sensor_offsets(mode, window)
    mode_code = _MODE_CODE.substitute(
        substitutions,
        novelty=novelty_expression,
        check_healthy_levels=check_healthy_levels,
        write_auxiliary=_WRITE_AUXILIARY if auxiliary_offsets else "",
        write_probe_auxiliary=_WRITE_PROBE_AUXILIARY if auxiliary_offsets else "",
        float_function=function_names[0],
        int16_function=function_names[1],
        sensor_pointers=format_initializer(
            f"samples + {sensor_offsets[name]}" if name in sensor_offsets else "NULL" for name in sensor_names
        ),
        probe_count=PROBE_COUNT,
        tolerance=format_short_float(
            PROBE_TOLERANCE[firmware.precision] * max(1.0, np.abs(tables["probe_logits"]).max())
        ),
    )
    diagnosis = render_diagnosis(mode.plan.shapes, network.outputs, SCALAR.lanes, fragments)
    definitions = (format_table(name, values) for name, values in tables.items())
    return "\n".join([*definitions, "", network.code, diagnosis, mode_code])


def _compute_sensor_offsets(mode: ModeModel, window: int) -> dict[str, int]:
    """Return, by sensor name, the index of its first sample in a window of `mode`."""
    offsets = accumulate((len(sensor.levels) * window for sensor in mode.sensors), initial=0)
    return {sensor.name: offset for sensor, offset in zip(mode.sensors, offsets, strict=False)}


def _render_dispatch(firmware: Firmware, substitutions: dict[str, str]) -> str:
    """Return the public functions that span the modes: mode selection, prediction with fallback, and the self-test."""
    sensor_bits = {sensor.name: 1 << index for index, sensor in enumerate(firmware.sensors)}
    masks = [sum(sensor_bits[sensor.name] for sensor in mode.sensors) for mode in firmware.modes]
    channel_sensors = [index for index, sensor in enumerate(firmware.sensors) for _ in sensor.levels]

    def render_predict(function: str, sample_type: str, callee: str, has_scales: bool) -> str:
        arguments = f"sensors, {'mode_scales, ' * has_scales}{substitutions['auxiliary_argument']}scratch, &live"
        cases = (f"        case {index}: result = {callee}_{index}({arguments}); break;" for index in range(len(masks)))
        return _PREDICT_FUNCTION.substitute(
            substitutions,
            function=function,
            sample_type=sample_type,
            scales_parameter="const float *scales, " * has_scales,
            select_scales=_SELECT_SCALES.substitute(substitutions) * has_scales,
            cases="\n".join(cases),
        )

    return _DISPATCH_CODE.substitute(
        substitutions,
        mode_sensor_masks=format_table("mode_sensor_masks", np.array(masks, np.uint8)),
        all_channel_sensors=format_table("all_channel_sensors", np.array(channel_sensors, np.uint8)),
        predict_functions=render_predict("predict", "float", "diagnose_float", has_scales=False)
        + render_predict("int16_predict", "int16_t", "diagnose_int16", has_scales=True),
        failure_count=" + ".join(
            f"count_failed_probes_{index}(samples, (float *)scratch)" for index in range(len(masks))
        ),
    )
