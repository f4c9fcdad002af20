"""Calibrates, and then leaves more and more layers in float until the answers agree."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from tensord_daemon.quantize.agreement import Agreement, AgreementTally, Answer, tally_for
from tensord_daemon.quantize.formats.opening import Original
from tensord_daemon.quantize.layers import Layers, TensorKey, ValueRange
from tensord_daemon.quantize.ranking import worst_first
from tensord_daemon.quantize.running import SampleRunner, median_milliseconds
from tensord_daemon.quantize.samples import Sample
from tensord_daemon.worker.devices import source_of
from tensord_drivers.formats.metadata.files import with_metadata
from tensord_drivers.runtimes.native.reading import IT_IS_FLOAT
from tensord_shm.errors import InvalidArgumentError, RunFailedError, UnsupportedModelError
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import Metadata

_Item = TypeVar("_Item")

_RANKING_SAMPLES = 6
_MOST_FLOAT_SHARE = 1 / 4
"""Of the layers. With more of them in float, little of the speed-up would be left."""


class Progress(Protocol):
    def __call__(self, items: Iterable[_Item], stage: str, total: int, /) -> Iterable[_Item]:
        """Passes the items on, and shows how many have been dealt with."""


class SampleSplit(NamedTuple):
    calibration: Sequence[Sample]
    held_out: Sequence[Sample]


class SearchResult(NamedTuple):
    data: bytes
    float_layers: Collection[int]
    held_out: Agreement
    on_stock_runtime: Agreement
    float_ms: float
    integer_ms: float


class Search:
    def __init__(
        self,
        original: Original,
        layers: Layers,
        metadata: Metadata,
        split: SampleSplit,
        threshold: float,
        progress: Progress,
    ) -> None:
        self._original = original
        self._layers = layers
        self._reference = original.runner
        self._metadata = metadata
        self._split = split
        self._threshold = threshold
        self._progress = progress
        self._ranges = self._calibrate()

    def first_that_agrees(self, least: float | None) -> SearchResult:
        """It must agree on `native` with the held-out samples, and on the stock runtime with all of them."""
        split, shortfalls = self._split, []
        for floats in self._float_layers_to_try():
            data = self._file(set(self._layers.all).difference(floats))
            try:
                candidate = _runner("native", data)
            except UnsupportedModelError as refusal:
                if floats and str(refusal) == IT_IS_FLOAT:
                    break
                raise self._unquantizable(refusal) from None
            stage = f"checking with {len(floats)} of {len(self._layers.all)} layers in float"
            with contextlib.closing(candidate):
                latest = held_out = self._compare(candidate, self._shown(split.held_out, stage)).result()
                if held_out.reaches(least):
                    device, everything = self._original.device, (*split.held_out, *split.calibration)
                    with contextlib.closing(_runner(device, data)) as stock:
                        latest = self._compare(
                            stock, self._shown(everything, f"checking on {device}")
                        ).result()
                if latest.reaches(least):
                    inputs, _ = split.held_out[0].load()
                    float_ms, integer_ms = median_milliseconds((self._reference, candidate), inputs)
                    return SearchResult(data, floats, held_out, latest, float_ms, integer_ms)
            shortfalls.append((latest, len(floats)))
        raise self._refusal(shortfalls, least)

    def _refusal(self, shortfalls: Sequence[tuple[Agreement, int]], least: float | None) -> RunFailedError:
        """`shortfalls` has each attempt's agreement, and how many layers it left in float."""
        best, count = max(shortfalls, key=lambda each: each[0].agreement)
        most, layers = shortfalls[-1][1], len(self._layers.all)
        if count:
            tried = (
                f"that is the best attempt, with the {count} most sensitive of its {layers} layers in float"
            )
        else:
            tried = "that is with every layer in int8"
            tried += f"; leaving up to {most} of the {layers} in float did not help" if most else ""
        return RunFailedError(
            "nothing was written, because the int8 model's answers differ too much from the float model's.\n"
            f"  Measured: {best.percent} agreement, as {best.meaning};\n    {tried}.\n"
            f"  Needed: {100 * best.needed(least):g}%.\n"
            "  What to do:\n"
            "    give more samples, from where the model will work, in which the float model is sure of its answers;\n"
            "    check with `tensord inspect` that the model is fed as it was trained;\n"
            f"    if {best.percent} is enough for you, give a lower --agreement;\n"
            "    or serve the float model as it is: some networks bear 8 bits only if they were trained for it"
        )

    def _calibrate(self) -> dict[TensorKey, ValueRange]:
        model, tensors = self._original.model, self._layers.tensors()
        observe = model.observer(tensors)
        lows, highs = np.zeros((2, len(tensors)))
        for sample in self._shown(self._split.calibration, "calibrating"):
            low, high = np.transpose(observe(sample.load()[0]))
            lows, highs = np.minimum(lows, low), np.maximum(highs, high)
        if not np.isfinite(highs - lows).all():
            raise InvalidArgumentError(
                "the float model computes NaN or infinity from these samples, which no scale can hold; "
                "check with `tensord inspect` how it is fed"
            )
        seen = dict(zip(tensors, zip(lows.tolist(), highs.tolist(), strict=True), strict=True))
        return self._layers.useful_ranges(seen, model.outputs)

    def _float_layers_to_try(self) -> Iterator[list[int]]:
        """None at first, and then half as many again each time."""
        floats: list[int] = []
        yield floats
        ranked, most = (
            worst_first(self._layers.all, self._damage),
            round(len(self._layers.all) * _MOST_FLOAT_SHARE),
        )
        while (more := min(max(len(floats) // 2, 1), most - len(floats))) > 0:
            found = itertools.islice(ranked, more)
            floats = [*floats, *self._progress(found, "finding the layers that hurt most", more)]
            yield floats

    def _damage(self, layers: Sequence[int]) -> float:
        """Only calibration samples choose the layers. `native` would refuse a model with so little in integers."""
        samples = self._split.calibration
        step = max(len(samples) // (2 * _RANKING_SAMPLES), 1)  # From the half in which most is found.
        with contextlib.closing(_runner(self._original.device, self._file(layers))) as candidate:
            return self._compare(candidate, samples[::step][:_RANKING_SAMPLES]).damage

    def _file(self, layers: Collection[int]) -> bytes:
        data = self._original.model.quantized(self._layers.integer_nodes(layers), self._ranges)
        return with_metadata(data, self._metadata)

    def _compare(self, candidate: SampleRunner, samples: Iterable[Sample]) -> AgreementTally:
        reference = self._reference
        tally = tally_for(reference.metadata, reference.head, self._threshold)
        for sample in samples:
            inputs, outputs = sample.load()
            tally.add(
                Answer(reference.reader, reference.as_run(inputs, outputs)),
                Answer(candidate.reader, candidate.as_run(inputs, candidate.outputs(inputs))),
            )
        return tally

    def _shown(self, samples: Sequence[Sample], stage: str) -> Iterable[Sample]:
        return self._progress(samples, stage, len(samples))

    def _unquantizable(self, refusal: UnsupportedModelError) -> UnsupportedModelError:
        if str(refusal) == IT_IS_FLOAT:
            kinds = ", ".join(self._layers.float_only_kinds()) or "those after its last weights"
            cause = f"most of its arithmetic is in operators that have no integer form: {kinds}"
        else:
            cause = str(refusal).removesuffix(". Use another device for this model")
        return UnsupportedModelError(
            f"the model cannot be quantized: {cause}. Export it without them, or serve it in float as it is"
        )


def _runner(device: str, data: bytes) -> SampleRunner:
    """With nothing said about it, so that it is read as it will be when it is served."""
    return SampleRunner(device, source_of(ModelFiles.from_bytes(data)), Statement())
