"""The random cases of floats, with infinities, NaNs and the like among their inputs."""

import math

import numpy as np

from tests.support.engine.makers import make_case

UNUSUAL_FLOATS = np.array(
    [0, -0.0, 1e-45, -1e-39, 88.7, 89, -87, -104, 3e38, -3e38, math.inf, -math.inf, math.nan], "f4"
)
_MAKERS = (
    "exact_float_function", "near_float_function", "float_arithmetic", "float_softmax", "matmul", "reduction", "top_k",
    "cast", "arg_extreme", "max_pool", "average_pool",
)  # fmt: skip


def with_unusual_floats(seeds):
    """Each case, after the name of its maker."""
    for name in _MAKERS:
        for seed in seeds:
            case = make_case(name, seed)
            floats = [x for x in case.inputs if x.dtype == np.float32]
            for x in floats:
                x.flat[case.rng.integers(x.size, size=1 + x.size // 8)] = case.rng.choice(
                    UNUSUAL_FLOATS, 1 + x.size // 8
                )
            if floats:
                yield name, case
