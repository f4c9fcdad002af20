"""Opening ONNX Runtime sessions that are quiet, never spin and never change provider by themselves."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tensord_drivers.adapters import import_runtime, reason, require_release
from tensord_shm.errors import InvalidModelError, UnsupportedModelError

CPU = "CPUExecutionProvider"

FATAL_ONLY = 4
"""Errors come back as exceptions, so the log would only repeat them."""
_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
_UNSUPPORTED = re.compile(
    "NOT_IMPLEMENTED|EP_FAIL|not a registered function|No Op registered|Unsupported model IR|official support"
)


@cache
def runtime() -> Any:
    # Official builds start an uploader on import, before any call could switch it off.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = import_runtime(
        "onnxruntime", extra="onnx", hint=", and on a Jetson NVIDIA's onnxruntime-gpu too"
    )
    require_release(module, "1.23")
    module.disable_telemetry_events()
    module.set_default_logger_severity(FATAL_ONLY)
    return module


def open_session(
    model: str | bytes,
    *,
    level: int,
    threads: int = 1,
    provider: str = CPU,
    provider_options: Mapping[str, str] | None = None,
    plug_in_devices: Sequence[Any] = (),
    entries: Mapping[str, str] | None = None,
    save_to: str = "",
    log_severity: int = FATAL_ONLY,
) -> Any:
    """`model` is a path or the content of a model that refers to no other file."""
    ort = runtime()
    options = ort.SessionOptions()
    options.log_severity_level = log_severity
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[level])
    # Left to choose, the runtime also pins its threads, even to cores that the process may not use.
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # The runtime's own arena never shrinks. The worker's heap reuses memory as well, and can give it back.
    options.enable_cpu_mem_arena = False
    options.optimized_model_filepath = save_to
    for key, value in {
        "session.intra_op.allow_spinning": "0",
        "session.inter_op.allow_spinning": "0",
        "session.load_model_format": "ONNX",
        "session.save_model_format": "ONNX",
        **(entries or {}),
    }.items():
        options.add_session_config_entry(key, value)
    try:
        if plug_in_devices:  # Asked for by name, a plug-in's provider is passed over in silence.
            options.add_provider_for_devices(list(plug_in_devices), dict(provider_options or {}))
        return ort.InferenceSession(
            model,
            options,
            providers=None if plug_in_devices else [(provider, dict(provider_options or {}))],
            enable_fallback=False,
            read_config_from_model=False,
        )
    except Exception as error:  # The runtime's exceptions have no base class of their own.
        if provider != CPU or _UNSUPPORTED.search(str(error)):
            raise UnsupportedModelError(f"{provider} cannot run the model: {reason(error)}") from error
        raise InvalidModelError(f"ONNX Runtime finds the model invalid: {reason(error)}") from error
