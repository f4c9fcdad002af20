import importlib.util
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from tensord_drivers.adapters import (
    MemoryFile,
    Target,
    adds_products_in_16_bits,
    operation_support,
    processor_features,
    unhonoured,
)
from tensord_drivers.formats.onnx import looks_like_onnx, mentions_integer_products
from tensord_drivers.interface import CostAtShapes, Driver, Instance, ModelSource, Program
from tensord_drivers.runtimes.onnxruntime.binding import SessionInstance, ShapePredictor
from tensord_drivers.runtimes.onnxruntime.description import METADATA_KEY, SessionFacts
from tensord_drivers.runtimes.onnxruntime.providers import Provider
from tensord_drivers.runtimes.onnxruntime.sessions import CPU, open_session, runtime
from tensord_drivers.vendor_caches import with_private_caches
from tensord_shm.errors import DeviceUnavailableError, UnsupportedModelError
from tensord_shm.specs import CompileOptions, Cost, DeviceSettings, Shape

_DEFAULT_LEVEL = 3
_HALF_PRECISION = {
    "TensorrtExecutionProvider": {"trt_fp16_enable": "True"},
    "MIGraphXExecutionProvider": {"migraphx_fp16_enable": "1"},
}


class OnnxRuntimeDriver(Driver):
    auto_rank = 30

    def __init__(self, settings: DeviceSettings) -> None:
        ort = runtime()
        if importlib.util.find_spec("onnx") is None:
            raise DeviceUnavailableError("onnx is not installed; install tensord's extra [onnx-reader]")
        self.version = ort.__version__
        self._options = {key: str(value) for key, value in settings.options.items()}
        self._provider = Provider(settings.target or CPU, plug_in=self._options.pop("package", None))
        if self._provider.name == CPU and settings.options:
            raise DeviceUnavailableError(f"{CPU} takes no options; name the provider that they are for")
        caches_engines = str(settings.options.get("trt_engine_cache_enable")).lower() in ("true", "1")
        if caches_engines and not settings.options.get("trt_engine_cache_path"):
            raise DeviceUnavailableError(
                "trt_engine_cache_enable needs a folder; set trt_engine_cache_path too"
            )
        self._target = None
        if self._provider.name != CPU:
            self._target = Target(settings, lambda: self._provider.open(self._options))

    @classmethod
    def recognizes(cls, source: ModelSource) -> bool:
        return looks_like_onnx(source)

    def companions(self, source: ModelSource) -> Sequence[str]:
        from tensord_drivers.formats.onnx import files

        return files.companions(source)

    def operations(self, source: ModelSource) -> Sequence[tuple[str, bool]]:
        from tensord_drivers.formats.onnx import files
        from tensord_drivers.runtimes.onnxruntime.analysis import node_judge

        model = files.parse(source)
        return operation_support(
            [node.op_type for node in model.graph.node],
            lambda: self.compile(source, CompileOptions(), None).close(),
            node_judge(model, lambda node: open_session(node, level=0)),
        )

    def compile(self, source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> Program:
        if self._target is None:
            return _on_cpu(source, options, exported)
        return self._target.compile(
            lambda: self._on_provider(source, options), lambda: _on_cpu(source, options, None)
        )

    @classmethod
    def estimate_cost(
        cls, source: ModelSource, signature: int, shapes: Sequence[Shape], usual: CostAtShapes
    ) -> Cost:
        return _cost(source, shapes)

    def _on_provider(self, source: ModelSource, options: CompileOptions) -> "_SessionProgram":
        from tensord_drivers.formats.onnx import files
        from tensord_drivers.runtimes.onnxruntime.analysis import describe

        provider, model = self._provider.name, files.load(source)
        half = _HALF_PRECISION.get(provider, {}) if options.mixed_precision else {}
        provider_options = with_private_caches(half | self._options, source, (self.version, _level(options)))
        session = self._provider.open_session(
            model.SerializeToString(),
            provider_options,
            level=_level(options),
            threads=options.threads,
            entries={"session.record_ep_graph_assignment_info": "1"},
        )
        warnings = unhonoured(options, provider, "compile_mode", *(() if half else ["mixed_precision"]))
        if hasattr(session, "get_provider_graph_assignment_info"):
            parts = session.get_provider_graph_assignment_info()
            if not any(part.ep_name == provider for part in parts):
                why = self._provider.why_idle(model.SerializeToString(), provider_options)
                raise UnsupportedModelError(f"{provider} takes none of the model's operations: {why}")
            if left := sum(len(part.get_nodes()) for part in parts if part.ep_name != provider):
                warnings.append(f"{provider} leaves {left} of the model's operations to the CPU")
        return _SessionProgram(source, session, describe(model, session, in_place=False), provider, warnings)


def _cost(source: ModelSource, shapes: Sequence[Shape]) -> Cost:
    from tensord_drivers.formats.onnx import files
    from tensord_drivers.runtimes.onnxruntime.analysis import cost_at

    return cost_at(files.load_without_weights(source), shapes)


def _level(options: CompileOptions) -> int:
    return _DEFAULT_LEVEL if options.optimization_level is None else options.optimization_level


def _on_cpu(source: ModelSource, options: CompileOptions, exported: ModelSource | None) -> "_SessionProgram":
    bfloat16 = options.mixed_precision and "bf16" in processor_features()  # As Arm names it.
    entries = {"mlas.enable_gemm_fastmath_arm64_bfloat16": "1"} if bfloat16 else {}
    warnings = unhonoured(options, CPU, "compile_mode", *(() if bfloat16 else ["mixed_precision"]))
    new_session = partial(open_session, threads=options.threads, entries=entries)
    if exported is not None:
        session = new_session(exported.path, level=0)
        encoded = session.get_modelmeta().custom_metadata_map[METADATA_KEY]
        description = msgspec.json.decode(encoded, type=SessionFacts)
        return _SessionProgram(source, session, description, CPU, warnings)

    from tensord_drivers.formats.onnx import files
    from tensord_drivers.runtimes.onnxruntime.analysis import describe

    model = files.load(source)
    model.ClearField("metadata_props")
    # A session that is given bytes keeps them for as long as it lives.
    whole, optimised = MemoryFile("onnx", model.SerializeToString()), MemoryFile("onnx-optimised")
    session = new_session(whole.path, level=_level(options), save_to=optimised.path)
    whole.close()
    description = describe(model, session, in_place=True)
    # Whoever names a level gets the numbers that the runtime itself gives at that level.
    may_saturate = options.optimization_level is None and adds_products_in_16_bits()
    if mentions_integer_products(source) and (mended := _mended(optimised, may_saturate=may_saturate)):
        session = new_session(mended.path, level=0, save_to=optimised.path)
    program = _SessionProgram(source, session, description, CPU, warnings)
    program.optimised = optimised
    return program


def _mended(optimised: MemoryFile, *, may_saturate: bool) -> MemoryFile | None:
    """The model that the runtime saved, so that it loads again and computes exactly. None if it already does."""
    import onnx

    from tensord_drivers.runtimes.onnxruntime.analysis import drop_premature_axes
    from tensord_drivers.runtimes.onnxruntime.saturation import make_weights_unsigned

    model = onnx.ModelProto.FromString(optimised.read())
    changes = (drop_premature_axes(model), may_saturate and make_weights_unsigned(model))
    return MemoryFile("onnx", model.SerializeToString()) if any(changes) else None


class _SessionProgram(Program):
    defines_outputs = True
    copies_weights = True

    def __init__(
        self, source: ModelSource, session: Any, description: SessionFacts, provider: str, warnings: list[str]
    ) -> None:
        self._source = source
        self._session = session
        self._description = description
        self._predictor = ShapePredictor(description)
        self.optimised: MemoryFile | None = None
        """The model as the runtime has rewritten it, unless it was loaded from an export."""
        self.signatures = [description.signature]
        self.backend = f"ONNX Runtime {runtime().__version__}, {provider}"
        self.weight_bytes = description.weight_bytes
        self.warnings = warnings

    def instantiate(self, signature: int) -> Instance:
        return SessionInstance(self._session, self._description, self._predictor)

    def cost(self, signature: int, shapes: Sequence[Shape]) -> Cost:
        if list(shapes) == [port.default_shape for port in self._description.signature.inputs]:
            return self._description.default_cost
        return _cost(self._source, shapes)

    def export(self) -> bytes | None:
        if self.optimised is None or self.on_fallback:
            return None
        from tensord_drivers.runtimes.onnxruntime.analysis import as_trailer

        return self.optimised.read() + as_trailer(self._description)

    def close(self) -> None:
        self._session = self.optimised = None
        del self._source
