"""The options of a session and of a run."""

import enum
from dataclasses import dataclass, field

from tensord.compat._unsupported import StandIn, unsupported


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


_HOUSEKEEPING_ENTRIES = {
    "session.intra_op.allow_spinning",
    "session.inter_op.allow_spinning",
    "session.force_spinning_stop",
    "session.dynamic_block_base",
    "session.intra_op_thread_affinities",
    "session.use_env_allocators",
    "session.use_device_allocator_for_initializers",
    "session.disable_prepacking",
}
"""These tune threads and memory, which the daemon looks after, and change no result."""


@dataclass(slots=True, eq=False)
class SessionOptions(StandIn):
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    intra_op_num_threads: int = 0

    # A session refuses these unless they are off.
    enable_profiling: bool = False
    optimized_model_filepath: str = ""

    # The daemon decides these for all its clients, and none changes a result.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"

    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        if key not in _HOUSEKEEPING_ENTRIES:
            raise unsupported(f"the session configuration entry {key!r}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the session options have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class RunOptions(StandIn):
    terminate: bool = False
    """Fails the runs that start while it is set. One that has begun goes on to its end."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


def optimization_level(options: SessionOptions) -> int | None:
    """As `compile` takes it, or None for the default. Raises for options that the daemon cannot honour."""
    for name in ("enable_profiling", "optimized_model_filepath"):
        if getattr(options, name):
            raise unsupported(f"SessionOptions.{name}")
    level = GraphOptimizationLevel(options.graph_optimization_level)
    if level is GraphOptimizationLevel.ORT_ENABLE_LAYOUT:
        raise unsupported(f"the optimization level {level.name}")
    return None if level is GraphOptimizationLevel.ORT_ENABLE_ALL else int(level)
