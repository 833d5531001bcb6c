"""Reads an ONNX file, with each preprocessing operator that a renderer implements as one node."""

from edgediag.compiler.reading import OnnxGraph, OnnxNode, read_graph
from edgediag.onnx_graph.builder import DOMAIN
from edgediag.onnx_graph.functions import MEL_SPECTROGRAM, POWER_SPECTRUM, ZSCORE
from edgediag.spec.errors import InputError


def read_model(model: bytes, supports_spectra: bool) -> OnnxGraph:
    """Return the graph of the ONNX file `model`. Without `supports_spectra`, spectra are inlined."""
    names = list(_CONVERTERS) if supports_spectra else [ZSCORE]
    graph = read_graph(model, names)
    converters = {f"{DOMAIN}.{name}": _CONVERTERS[name] for name in names}
    for index, node in enumerate(graph.nodes):
        if node.op in converters:
            try:
                graph.nodes[index] = converters[node.op](graph, node)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise InputError(f"The model's {node.op} node is invalid: {error}. Compress again.") from error
    return graph


def _check_output_shape(graph: OnnxGraph, node: OnnxNode, expected: tuple[int, ...]) -> None:
    """Generated code trusts a node's attributes, so they must agree with the shape that its function's body gives."""
    if (shape := graph.shapes[node.outputs[0]]) != expected:
        raise ValueError(f"its output has the shape {shape}, expected {expected}")


def _convert_zscore(graph: OnnxGraph, node: OnnxNode) -> OnnxNode:
    zscores, inverse_levels = node.outputs
    _check_output_shape(graph, node, graph.shapes[node.inputs[0]])
    return OnnxNode("LayerNormalization", node.inputs[:2], [zscores, "", inverse_levels], node.attributes)


def _convert_power_spectrum(graph: OnnxGraph, node: OnnxNode) -> OnnxNode:
    batch_size, channel_count, row_count, column_count = graph.shapes[node.inputs[0]]
    _check_output_shape(graph, node, (batch_size, channel_count, (column_count + 1) // 2, row_count))
    return OnnxNode("PowerSpectrum", node.inputs[:1], node.outputs, {"gain": node.attributes["divisor"] ** -2.0})


def _convert_mel_spectrogram(graph: OnnxGraph, node: OnnxNode) -> OnnxNode:
    batch_size, channel_count, length = graph.shapes[node.inputs[0]]
    taper, filters = graph.arrays[node.inputs[1]][0].ravel(), graph.arrays[node.inputs[2]]
    hop, pad, bin_count = node.attributes["hop"], node.attributes["pad"], len(taper) // 2 + 1
    has_valid_frames = hop >= 1 and pad in (0, len(taper) // 2) and len(taper) <= length
    if not has_valid_frames or batch_size != 1 or filters.shape[1:] != (2 * bin_count,):
        raise ValueError(f"hop={hop}, pad={pad} or the filters do not fit frames of {len(taper)} in {length} samples")
    _check_output_shape(graph, node, (channel_count, len(filters), (length + 2 * pad - len(taper)) // hop + 1))
    attributes = {"taper": taper, "filters": filters[:, :bin_count], "hop": hop, "pad": pad}
    attributes["reflects"] = node.attributes["mode"] == "reflect"
    return OnnxNode("MelSpectrogram", node.inputs[:1], node.outputs, attributes)


_CONVERTERS = {
    ZSCORE: _convert_zscore,
    POWER_SPECTRUM: _convert_power_spectrum,
    MEL_SPECTROGRAM: _convert_mel_spectrogram,
}
