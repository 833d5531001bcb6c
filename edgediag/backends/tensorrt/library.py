"""Builds and loads TensorRT engines, and hides the differences between TensorRT's versions."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from edgediag.spec.errors import InputError, format_setting
from edgediag.spec.model import CAST, FP16_SUFFIX, PREPROCESSING

_MIN_STRONGLY_TYPED_VERSION = (10, 12)  # earlier versions have the flag, but not for every layer


class TensorRt:
    """Wraps `module`, which is `tensorrt`, or TensorRT-RTX: the API of version 11 with its own version numbers."""

    def __init__(self, module: Any) -> None:
        self.module, self.version = module, str(module.__version__)
        major_minor = tuple(map(int, self.version.split(".")[:2]))
        self.strongly_typed = not hasattr(module.BuilderFlag, "FP16") or major_minor >= _MIN_STRONGLY_TYPED_VERSION
        if not self.strongly_typed and major_minor < (10, 0):
            raise InputError(f"TensorRT {self.version} is too old. Install TensorRT 10 or 11, or JetPack 6.1 or later.")
        self._logger = _get_logger(module)
        self._runtime = module.Runtime(self._logger)

    def build(self, model: bytes) -> bytes:
        """Return the serialised engine of the ONNX file `model`, in that file's precision."""
        from edgediag.storage.portable import detect_precision, to_standalone

        trt, builder = self.module, self.module.Builder(self._logger)
        # The flag's value differs between versions.
        network = builder.create_network(self.strongly_typed << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(to_standalone(model)):
            raise self._make_build_error("; ".join(str(parser.get_error(index)) for index in range(parser.num_errors)))
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # it would round FP32 to 10 bits
        if not self.strongly_typed and (precision := detect_precision(model)) != "fp32":
            # The flag allows the reduced precision in every layer, so the file's FP32 layers are constrained.
            config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
            for layer in (
                *find_preprocessing_layers(network),
                *(find_fp32_layers(network) if precision == "fp16" else ()),
            ):
                if layer.get_output(0).dtype == trt.float32:
                    layer.precision = trt.float32
                    layer.set_output_type(0, trt.float32)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise self._make_build_error("see its log above")
        return bytes(engine)

    def load(self, serialized_engine: bytes) -> Any:
        """Return the engine, or None if it is incompatible with this TensorRT or this GPU."""
        return self._runtime.deserialize_cuda_engine(serialized_engine)

    def _make_build_error(self, cause: str) -> InputError:
        return InputError(
            f"TensorRT {self.version} cannot build the model: {cause}\nUse another {format_setting('backend')}."
        )


@cache
def _get_logger(module: Any) -> Any:
    """Return one logger per module, since TensorRT keeps using the first for the lifetime of the process."""
    return module.Logger(module.Logger.ERROR)


def find_fp32_layers(network: Any) -> Iterator[Any]:
    """Yield the layers of an FP16 `network` that neither read nor write an FP16 tensor, such as norms and sums."""
    fp16_tensors: set[str] = set()
    for layer in map(network.get_layer, range(network.num_layers)):
        inputs = {tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None}
        outputs = {layer.get_output(index).name for index in range(layer.num_outputs)}
        reads_fp16 = not fp16_tensors.isdisjoint(inputs)
        # The parser adds layers with tensors of its own, which have the type of their input.
        if any(name.endswith(FP16_SUFFIX) for name in outputs) or (reads_fp16 and not layer.name.startswith(CAST)):
            fp16_tensors |= outputs
        elif not reads_fp16:
            yield layer


def find_preprocessing_layers(network: Any) -> Iterator[Any]:
    """Yield the layers named as preprocessing, and their ancestors, which the parser may add under other names."""
    upstream_tensors: set[str] = set()
    for layer in map(network.get_layer, reversed(range(network.num_layers))):
        outputs = (layer.get_output(index).name for index in range(layer.num_outputs))
        # Q/DQ nodes are named after the tensor that they round, which may be preprocessing's result.
        is_named = layer.name.startswith(PREPROCESSING) and "quantizelinear" not in layer.name.lower()
        if is_named or not upstream_tensors.isdisjoint(outputs):
            inputs = map(layer.get_input, range(layer.num_inputs))
            upstream_tensors.update(tensor.name for tensor in inputs if tensor is not None)
            yield layer
