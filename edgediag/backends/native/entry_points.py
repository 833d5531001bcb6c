"""Generates a model's C source, with two entry points for Python: `run` for many windows, and `predict` for one."""

from itertools import accumulate

from edgediag.backends import records
from edgediag.backends.native.compiled import CompiledModel
from edgediag.backends.native.context import FIELDS
from edgediag.backends.native.toolchain import FLAGS
from edgediag.compiler.c.code import format_float
from edgediag.compiler.c.diagnosis import CLIPPING, render_diagnosis
from edgediag.compiler.c.helpers import prepend_helpers
from edgediag.compiler.c.machine import VECTOR_UNITS
from edgediag.compiler.c.network import CAPABILITIES, render_network
from edgediag.compiler.memory import round_up
from edgediag.compiler.plan import plan_model
from edgediag.spec.model import LOGITS, SAMPLES
from edgediag.storage.checksum import compute_checksum

# `dtype` and `array` follow NumPy's ABI, in which these fields are the same in versions 1 and 2. Strides are in bytes.
_TEMPLATE = """
#define OBJECT_HEADER char header[OBJECT_BYTES - sizeof(void *)]; const void *type
typedef struct { OBJECT_HEADER; } object;
typedef struct { OBJECT_HEADER; object *scalar_type; char kind, type_code, byte_order; } dtype;
typedef struct { OBJECT_HEADER; char *data; int ndim; ptrdiff_t *shape, *strides; object *base; dtype *dtype; } array;
typedef object *entry_point(object *self, object *const *args, ptrdiff_t positional_count, object *keywords);
typedef struct { %(fields)s } context;
typedef struct { const char *data; ptrdiff_t sample_stride, window_stride; char type_code; } channel_view;

/* Fills `views` from an array of shape (length), (channels, length) or (windows, channels, length). Returns the number
   of channels, or 0 if that exceeds `capacity` or if `argument` is not a readable array of `window_count` windows. */
INLINE ptrdiff_t parse_channels(
    const context *ctx, object *argument, ptrdiff_t window_count, ptrdiff_t hop, channel_view *views, ptrdiff_t capacity
) {
    const array *input = (const array *)argument;
    if (argument->type != ctx->ndarray || input->ndim < 1 || input->ndim > 3) return 0;
    char code = input->dtype->type_code, byte_order = input->dtype->byte_order;
    ptrdiff_t time_axis = input->ndim - 1, length = input->shape[time_axis];
    ptrdiff_t channel_count = time_axis ? input->shape[time_axis - 1] : 1;
    int has_windows = time_axis == 2 ? hop < 0 && input->shape[0] == window_count && length == WINDOW
                    : hop > 0 ? length >= (window_count - 1) * hop + WINDOW : !hop && length == WINDOW;
    int is_supported = (code == 'f' || code == 'd' || code == 'h' || code == 'i') && byte_order == '=';
    if (!has_windows || !is_supported || channel_count > capacity) return 0;
    for (ptrdiff_t channel = 0; channel < channel_count; channel++) {
        const char *data = input->data + (time_axis ? channel * input->strides[time_axis - 1] : 0);
        ptrdiff_t stride = input->strides[time_axis];
        views[channel] = (channel_view){data, stride, time_axis == 2 ? input->strides[0] : hop * stride, code};
    }
    return channel_count;
}

#define CONVERT(type, stride) for (ptrdiff_t index = 0; index < WINDOW; index++) { \\
    type sample; \\
    __builtin_memcpy(&sample, source + index * (stride), sizeof sample); \\
    destination[index] = (float)sample * factor; \\
}
/* A constant stride lets the compiler vectorise the common cases: one channel, or two that are interleaved.
   Integers are scaled to the range of -1 to 1, as in `signals/samples.py`. */
NOINLINE void convert_samples(
    float *RESTRICT destination, const char *RESTRICT source, ptrdiff_t stride, char type_code, float factor
) {
    factor *= type_code == 'h' ? 0x1p-15f : type_code == 'i' ? 0x1p-31f : 1.0f;
    if (type_code == 'h' && stride == 2) CONVERT(int16_t, 2)
    else if (type_code == 'h' && stride == 4) CONVERT(int16_t, 4)
    else if (type_code == 'h') CONVERT(int16_t, stride)
    else if (type_code == 'i' && stride == 4) CONVERT(int32_t, 4)
    else if (type_code == 'i') CONVERT(int32_t, stride)
    else if (type_code == 'f' && stride == 4) CONVERT(float, 4)
    else if (type_code == 'f' && stride == 8) CONVERT(float, 8)
    else if (type_code == 'f') CONVERT(float, stride)
    else if (stride == 8) CONVERT(double, 8)
    else CONVERT(double, stride)
}

/* Fills `record` up to and including its logits, and points `samples` to each channel's scaled samples. */
NOINLINE void diagnose_window(
    const context *ctx, const channel_view *views, ptrdiff_t window_index, float *scratch, const float **samples,
    float *record
) {
    for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
        const channel_view *view = views + channel;
        const char *source = view->data + window_index * view->window_stride;
        float *converted = scratch + SAMPLES_OFFSET + channel * SAMPLES_PITCH;
        int in_place = view->type_code == 'f' && view->sample_stride == 4 && ctx->scale_factors[channel] == 1.0f
            && (uintptr_t)source %% 4 == 0;
        if (!in_place)
            convert_samples(converted, source, view->sample_stride, view->type_code, ctx->scale_factors[channel]);
        samples[channel] = in_place ? (const float *)source : converted;
        record[RECORD_CLIPPED + channel] = (float)is_clipped(samples[channel], WINDOW, scratch + EXTREMA_OFFSET);
    }
%(auxiliary_copies)s
    network(samples, ctx->weights, scratch);
    int guess = find_best_class(scratch);
    record[RECORD_GUESS] = (float)guess;
    record[RECORD_SUSPECT] = (float)(guess < 0 || !has_normal_levels(scratch, ctx->inverse_level_bounds));
    float novelty = NAN;
    if (ctx->gaussians && guess >= 0)
        novelty = __builtin_sqrtf(compute_squared_novelty(scratch, guess, ctx->class_offsets, ctx->gaussians));
    if (ctx->healthy_bounds && guess == ctx->healthy_index)
        novelty = apply_healthy_bounds(scratch, ctx->healthy_bounds, novelty);
    record[RECORD_NOVELTY] = novelty > MAX_NOVELTY ? MAX_NOVELTY : novelty;
    __builtin_memcpy(record + RECORD_LOGITS, scratch + LOGITS_OFFSET, 4 * CLASSES);
}

/* run(records, scratch, hop, *signals), with a hop of -1 for 3-D signals. Returns False if it cannot read them. */
static object *run(object *self, object *const *args, ptrdiff_t positional_count, object *keywords) {
    const context *ctx = (const context *)((array *)self)->data;
    const array *records = (const array *)args[0];
    float *record = (float *)records->data, *scratch = (float *)((array *)args[1])->data;
    ptrdiff_t window_count = records->shape[0], hop = ctx->PyLong_AsSsize_t(args[2]), view_count = 0;
    channel_view views[CHANNELS];
    const float *samples[CHANNELS];
    (void)keywords;
    for (ptrdiff_t index = 3; index < positional_count; index++) {
        ptrdiff_t capacity = CHANNELS - view_count;
        ptrdiff_t count = parse_channels(ctx, args[index], window_count, hop, views + view_count, capacity);
        if (!count) return ctx->PyBool_FromLong(0);
        view_count += count;
    }
    if (view_count != CHANNELS) return ctx->PyBool_FromLong(0);
    void *thread_state = ctx->PyEval_SaveThread();
    for (ptrdiff_t window_index = 0; window_index < window_count; window_index++, record += RECORD_WIDTH) {
        diagnose_window(ctx, views, window_index, scratch, samples, record);
%(output_copies)s
    }
    ctx->PyEval_RestoreThread(thread_state);
    return ctx->PyBool_FromLong(1);
}

NOINLINE object *call_fallback(const context *ctx, object *const *args, ptrdiff_t positional_count, object *keywords) {
    if (positional_count) return ctx->PyObject_CallFunctionObjArgs(ctx->fallback, args[0], (object *)0);  /* raises */
    object *kwargs = ctx->PyDict_New(), *result = 0;
    ptrdiff_t count = keywords ? ctx->PyTuple_Size(keywords) : 0, index = 0;
    if (!kwargs) return 0;
    while (index < count && !ctx->PyDict_SetItem(kwargs, ctx->PyTuple_GetItem(keywords, index), args[index])) index++;
    if (index == count) result = ctx->PyObject_Call(ctx->fallback, ctx->empty_tuple, kwargs);
    ctx->Py_DecRef(kwargs);
    return result;
}

/* Returns the index of the sensor called `name`, or -1. Interned strings match in the first loop. */
INLINE ptrdiff_t find_sensor(const context *ctx, object *name) {
    for (ptrdiff_t sensor = 0; sensor < ctx->sensor_count; sensor++)
        if (name == ctx->sensor_names[sensor]) return sensor;
    for (ptrdiff_t sensor = 0; sensor < ctx->sensor_count; sensor++)
        if (!ctx->PyUnicode_Compare(name, ctx->sensor_names[sensor])) return sensor;
    return -1;
}

/* predict(**sensors). Another mode's sensors go to the next mode's function, and a suspect window to the fallback.
   It holds the GIL throughout, so that two threads never use the scratch memory at the same time. */
static object *predict(object *self, object *const *args, ptrdiff_t positional_count, object *keywords) {
    const context *ctx = (const context *)((array *)self)->data;
    channel_view views[CHANNELS];
    const float *samples[CHANNELS];
    int matches_mode = !positional_count && keywords && ctx->PyTuple_Size(keywords) == ctx->sensor_count;
    for (ptrdiff_t index = 0; matches_mode && index < ctx->sensor_count; index++) {
        ptrdiff_t sensor = find_sensor(ctx, ctx->PyTuple_GetItem(keywords, index));
        matches_mode = sensor >= 0;
        if (!matches_mode) break;
        ptrdiff_t first = ctx->channel_offsets[sensor], count = ctx->channel_offsets[sensor + 1] - first;
        matches_mode = parse_channels(ctx, args[index], 1, 0, views + first, count) == count;
    }
    if (!matches_mode && ctx->next_predict)
        return ctx->next_predict(ctx->next_context, args, positional_count, keywords);
    if (!matches_mode) return call_fallback(ctx, args, positional_count, keywords);
    float *record = ctx->scratch + RECORD_OFFSET;
    diagnose_window(ctx, views, 0, ctx->scratch, samples, record);
    if (record[RECORD_SUSPECT] != 0.0f) return call_fallback(ctx, args, positional_count, keywords);

    int is_unfamiliar = record[RECORD_NOVELTY] > *ctx->novelty_limit;
    object *guess = ctx->classes[(int)record[RECORD_GUESS]], *window_bytes = 0, *result = 0;
    object *record_bytes = ctx->PyBytes_FromStringAndSize(record, 4 * (RECORD_LOGITS + CLASSES));
    if (!record_bytes) return 0;
    if (!is_unfamiliar) {
        result = ctx->PyObject_CallFunctionObjArgs(
            ctx->result_type, ctx->diagnosed, guess, guess, ctx->mode, ctx->layout, record_bytes, (object *)0);
    } else if ((window_bytes = ctx->PyBytes_FromStringAndSize(0, 4 * CHANNELS * WINDOW))) {
        char *destination = ctx->PyBytes_AsString(window_bytes);
        for (ptrdiff_t channel = 0; channel < CHANNELS; channel++) {
            char *row = destination + 4 * WINDOW * channel;
            UNROLL(4) for (ptrdiff_t index = 0; index + LANES <= WINDOW; index += LANES)
                store((float *)row + index, load(samples[channel] + index));
            for (ptrdiff_t index = WINDOW - WINDOW %% LANES; index < WINDOW; index++)
                ((float *)row)[index] = samples[channel][index];
        }
        result = ctx->PyObject_CallFunctionObjArgs(
            ctx->result_type, ctx->unfamiliar, ctx->none, guess, ctx->mode, ctx->layout, record_bytes, window_bytes,
            ctx->explain, (object *)0);
        ctx->Py_DecRef(window_bytes);
    }
    ctx->Py_DecRef(record_bytes);
    return result;
}

#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif
#define FAST_CALL_WITH_KEYWORDS 0x82
typedef struct { const char *name; entry_point *function; int flags; const char *doc; } method_definition;
EXPORT entry_point *const predict_address = predict;
EXPORT const method_definition run_definition = {"run", run, FAST_CALL_WITH_KEYWORDS, 0};
EXPORT const method_definition predict_definition = {"predict", predict, FAST_CALL_WITH_KEYWORDS,
    "predict($self, /, **sensors)\\n--\\n\\n"
    "Diagnose one window of raw samples, (window,) or (channels, window) per sensor that is present."};
"""


def generate_library_source(model: bytes, vector_unit: str) -> tuple[CompiledModel, str, tuple[str, ...]]:
    """Return the weights and metadata, the C source and the compiler flags of the ONNX file `model`.

    `vector_unit` is a key of `VECTOR_UNITS`.
    """
    plan, unit = plan_model(model, CAPABILITIES), VECTOR_UNITS[vector_unit]
    network, columns = render_network(plan, unit), records.get_record_columns(plan.shapes, plan.auxiliary_inputs)
    _, channels, window = plan.shapes[SAMPLES]
    pitch, record_width = round_up(window, 16), records.get_record_width(columns)
    # After the network's scratch memory: the converted samples, the workspace of `is_clipped`, one record, and the
    # auxiliary inputs, which are copied into the network's memory before each window.
    samples_offset = round_up(network.scratch_floats, 16)
    extrema_offset = samples_offset + channels * pitch
    record_offset = extrema_offset + pitch
    auxiliary_sizes = (plan.sizes[name] for name in plan.auxiliary_inputs)
    *offsets, scratch_floats = accumulate(auxiliary_sizes, initial=record_offset + record_width)
    auxiliary_offsets = dict(zip(plan.auxiliary_inputs, offsets, strict=True))
    constants = {
        "OBJECT_BYTES": object.__basicsize__,
        "SAMPLES_OFFSET": samples_offset,
        "SAMPLES_PITCH": pitch,
        "EXTREMA_OFFSET": extrema_offset,
        "RECORD_OFFSET": record_offset,
        "RECORD_WIDTH": record_width,
        "RECORD_GUESS": records.GUESS,
        "RECORD_NOVELTY": records.NOVELTY,
        "RECORD_SUSPECT": records.SUSPECT,
        "RECORD_CLIPPED": columns[records.CLIPPED].start,
        "RECORD_LOGITS": columns[LOGITS].start,
        "MAX_NOVELTY": format_float(records.MAX_NOVELTY),
    }
    auxiliary_copies = "\n".join(
        f"    __builtin_memcpy(scratch + {network.auxiliary_inputs[name]}, scratch + {offset}, {4 * plan.sizes[name]});"
        for name, offset in auxiliary_offsets.items()
    )
    output_copies = "\n".join(
        f"        __builtin_memcpy(record + {columns[name].start}, scratch + {offset}, {4 * plan.sizes[name]});"
        for name, offset in network.outputs.items()
        if name != LOGITS
    )
    fields = " ".join(f"{declaration.format(name)};" for name, declaration in FIELDS.items())
    sections = (
        network.code,
        render_diagnosis(plan.shapes, network.outputs, unit.lanes),
        CLIPPING,
        *(f"#define {name} {value}" for name, value in constants.items()),
        _TEMPLATE % {"fields": fields, "auxiliary_copies": auxiliary_copies, "output_copies": output_copies},
    )
    source = prepend_helpers("\n".join(sections), unit)
    source_checksum = compute_checksum(" ".join([source, *FLAGS, *unit.flags]).encode())
    weights = network.weights.tobytes()
    compiled = CompiledModel(source_checksum, unit.lanes, plan.shapes, auxiliary_offsets, scratch_floats, weights)
    return compiled, source, unit.flags
