"""A model's inputs and outputs, as the application names them and gives values for them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensord_shm.errors import InvalidArgumentError, NotFoundError
from tensord_shm.specs import PortSpec, QuantParams, Shape
from tensord_shm.text import choices

Key = int | str | None


@dataclass(frozen=True)
class Port:
    """An input or output of a model."""

    name: str
    index: int
    dtype: np.dtype[Any]
    shape: Shape
    """-1 where dynamic."""
    quantization: QuantParams | None
    zero_copy: bool
    """Whether the runtime itself reads or writes the shared memory."""


def ports_of(specs: Sequence[PortSpec], first_index: int = 0) -> tuple[Port, ...]:
    return tuple(
        Port(spec.name, index, np.dtype(spec.dtype), spec.shape, spec.quantization, spec.zero_copy)
        for index, spec in enumerate(specs, first_index)
    )


def find(names: Sequence[str], key: Key, what: str) -> int:
    """The index of a port or signature. Without a key, the first."""
    if isinstance(key, str):
        if key not in names:
            raise NotFoundError(f"the model has no {what} named {key!r}; {choices(key, names)}")
        return names.index(key)
    try:
        index = 0 if key is None else operator.index(key)
    except TypeError:
        raise InvalidArgumentError(
            f"an {what} is chosen by its index or its name, not by {type(key).__name__}"
        ) from None
    if not -len(names) <= index < len(names):
        raise NotFoundError(f"the model has no {what} {index}: it has {len(names)}")
    return index % len(names)


def as_tensor(spec: PortSpec, value: Any) -> NDArray[Any]:
    """An array must have the port's dtype: a silent cast of pixels or of quantized values is a wrong answer."""
    if isinstance(value, int | float | complex | list | tuple) and not isinstance(value, np.generic):
        try:
            natural = np.asarray(value)
            exact = natural.astype(spec.dtype)
            if exact.dtype.kind in "fc" or np.array_equal(exact, natural):
                return exact
        except (TypeError, ValueError, OverflowError):
            pass
        raise InvalidArgumentError(f"input {spec.name!r} takes {spec.dtype}, which cannot hold these values")
    array = np.asarray(value)
    if array.dtype != spec.dtype:
        raise InvalidArgumentError(f"input {spec.name!r} takes {_mismatch(spec, value, array)}")
    return array


def _mismatch(spec: PortSpec, value: object, array: NDArray[Any]) -> str:
    """What the port takes, what it was given instead, and what to do."""
    if isinstance(value, Mapping):
        return "an array, not a mapping; to give inputs by name, call model(**inputs)"
    if array.dtype == object and not isinstance(value, np.ndarray):
        return f"an array, not {type(value).__name__}"
    advice = f"try array.astype({spec.dtype!r})"
    if spec.quantization and array.dtype.kind == "f":
        advice = "try port.quantization.quantize(array)"
    elif array.dtype == np.uint8 and array.ndim in (3, 4) and array.shape[-1] in (1, 3, 4):
        advice = (
            "give a picture as a frame, with executor.set_input_frame, which resizes and normalises it "
            f"as the model wants; for other data, {advice}"
        )
    return f"{spec.dtype}, not {array.dtype}; {advice}"
