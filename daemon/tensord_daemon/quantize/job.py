"""The steps from a float model's file to an int8 one's."""

import contextlib
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tensord._preprocess import Filter
from tensord_daemon.quantize.agreement import Agreement, Answer, tally_for
from tensord_daemon.quantize.feeding import Feeder
from tensord_daemon.quantize.formats.interface import Arrays
from tensord_daemon.quantize.formats.opening import Original, open_model
from tensord_daemon.quantize.layers import Layers
from tensord_daemon.quantize.running import SampleRunner
from tensord_daemon.quantize.samples import Sample
from tensord_daemon.quantize.search import Progress, SampleSplit, Search, SearchResult
from tensord_daemon.quantize.sources import SampleSource, find_sources, has_pictures, pick
from tensord_shm.errors import InvalidArgumentError, UnsupportedModelError
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import DYNAMIC, Metadata

FEWEST_SAMPLES = 8
_USUAL_MOST_SAMPLES = (32, 1000)
_USUAL_SAMPLE_BYTES = 512 << 20
"""Unless the user says how many, as many samples are used as take this much on disk, within those two bounds."""
_USUAL_THRESHOLD = 0.5
_CONVINCING_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class QuantizeRequest:
    model: Path
    samples: Sequence[Path]
    output: Path
    statement: Statement
    """What the user says about the model."""
    agreement: float | None = None
    """The least, from 0 to 1. By default it depends on how agreement is measured."""
    threshold: float | None = None
    max_samples: int | None = None
    filter: Filter | None = None
    size: tuple[int, int] | None = None


class ModelSummary(msgspec.Struct):
    """The model before or after."""

    path: str
    bytes: int
    device: str
    median_ms: float


class QuantizeReport(msgspec.Struct, kw_only=True):
    before: ModelSummary
    after: ModelSummary
    speed_up: float
    calibration_samples: int
    held_out: Agreement
    """On `native`, with the samples that were not calibrated on."""
    on_stock_runtime: Agreement
    """On the float model's device, with all the samples."""
    layers: int
    float_layers: list[str]
    """Those that had to stay in float for the agreement."""
    float_operators: list[str]
    """The kinds of operator between the layers that have no integer form."""
    metadata: Metadata


def quantize(request: QuantizeRequest, progress: Progress) -> QuantizeReport:
    """Writes the output, or raises and leaves whatever is there untouched."""
    original = open_model(request.model, request.statement)
    with contextlib.ExitStack() as stack:
        reference = stack.enter_context(contextlib.closing(original.runner))
        stack.enter_context(_writing(request.output))
        output = _checked_output(request, original)
        _check_quantizable(Layers(original.model.nodes), reference)
        feeder = Feeder(reference, request.filter, request.size)
        _check_options(request, reference.metadata)
        threshold = _USUAL_THRESHOLD if request.threshold is None else request.threshold
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix=".tensord-", dir=output.parent))
        )
        sources = find_sources(request.samples, feeder, scratch)
        _check_sources(request, sources, output)
        picked = pick(sources, request.max_samples or _usual_limit(reference, feeder.metadata))
        split = _split(_findings(picked, reference, threshold, scratch, progress), reference)
        original.model.prepare_for({sample.input_shapes for half in split for sample in half})
        layers = Layers(original.model.nodes)
        search = Search(original, layers, feeder.metadata, split, threshold, progress)
        result = search.first_that_agrees(request.agreement)
        _replace(output, result.data, scratch)

    _warn_of_doubts(result)
    return QuantizeReport(
        before=ModelSummary(str(request.model), original.nbytes, original.device, result.float_ms),
        after=ModelSummary(str(request.output), len(result.data), "native", result.integer_ms),
        speed_up=result.float_ms / result.integer_ms,
        calibration_samples=len(split.calibration),
        held_out=result.held_out,
        on_stock_runtime=result.on_stock_runtime,
        layers=len(layers.all),
        float_layers=[layers.nodes[index].name for index in sorted(result.float_layers)],
        float_operators=layers.float_only_kinds(),
        metadata=feeder.metadata,
    )


def _checked_output(request: QuantizeRequest, original: Original) -> Path:
    output = Path(os.path.realpath(request.output))
    if os.path.lexists(output):
        if not output.is_file():
            raise InvalidArgumentError(f"--output {request.output} is no file; name the file to write")
        if any(output.samefile(path) for path in original.paths):
            raise InvalidArgumentError(f"--output {request.output} is the model itself; choose another name")
    if request.output.suffix.lower() in {".onnx", ".tflite"} - {original.suffix}:
        raise InvalidArgumentError(
            f"the result has the model's format, so --output should end in {original.suffix}"
        )
    return output


def _check_quantizable(layers: Layers, reference: SampleRunner) -> None:
    if reference.stateful:
        raise UnsupportedModelError(
            f"the model keeps state from run to run, which cannot be quantized; it has the operators "
            f"{', '.join(sorted({node.kind for node in layers.nodes}))}"
        )
    if not layers.all:
        raise UnsupportedModelError(
            "the model has no convolution or matrix product with weights, so there is nothing to quantize; it has "
            f"the operators {', '.join(sorted({node.kind for node in layers.nodes}))}"
        )


def _check_options(request: QuantizeRequest, metadata: Metadata) -> None:
    """Raises if an option would have no effect with this model."""
    said = request.statement
    if request.threshold is not None and (
        metadata.task in (None, "classify") or metadata.decoder == "class_map"
    ):
        raise InvalidArgumentError("--threshold is for a model that finds objects")
    if metadata.input_shape is None and (said.mean or said.scale or said.channel_order or said.fit):
        raise InvalidArgumentError(
            "--mean, --scale, --channel-order and --fit are for a model that takes pictures"
        )
    if said.pad is not None and metadata.fit not in ("letterbox", "top_left"):
        raise InvalidArgumentError("--pad is for a fit that leaves bars: letterbox or top_left")


def _check_sources(request: QuantizeRequest, sources: Sequence[SampleSource], output: Path) -> None:
    if output.exists() and any(output.samefile(source.path) for source in sources):
        raise InvalidArgumentError(f"--output {request.output} is one of the samples; choose another name")
    if request.filter and not has_pictures(sources):
        raise InvalidArgumentError("--filter is for pictures, and there is none among the samples")


def _usual_limit(reference: SampleRunner, metadata: Metadata) -> int:
    ports = (*reference.signature.inputs, *reference.signature.outputs)
    nbytes = sum(port.nbytes(port.default_shape) for port in ports)
    if metadata.input_shape and DYNAMIC not in metadata.input_shape:
        nbytes = max(nbytes, 4 * math.prod(metadata.input_shape))
    fewest, most = _USUAL_MOST_SAMPLES
    return min(max(_USUAL_SAMPLE_BYTES // (nbytes or 1), fewest), most)


def _findings(
    picked: Sequence[tuple[SampleSource, list[int]]],
    reference: SampleRunner,
    threshold: float,
    folder: Path,
    progress: Progress,
) -> dict[Sample, int]:
    """Runs the float model on each sample, and stores both."""
    tally, findings = tally_for(reference.metadata, reference.head, threshold), {}
    for inputs in progress(
        _read(picked), "running the float model", sum(len(indices) for _, indices in picked)
    ):
        if (sample := Sample.place_for(inputs, folder)) not in findings:
            outputs = reference.outputs(inputs)
            sample.save(inputs, outputs)
            findings[sample] = tally.finding(Answer(reference.reader, reference.as_run(inputs, outputs)))
    return findings


def _read(picked: Iterable[tuple[SampleSource, list[int]]]) -> Iterator[Arrays]:
    for source, indices in picked:
        with source.blamed():
            yield from source.read(indices)


def _split(findings: dict[Sample, int], reference: SampleRunner) -> SampleSplit:
    """Deals the samples out in the order of what is found in them, so that both halves get some of everything."""
    if len(findings) < FEWEST_SAMPLES:
        raise InvalidArgumentError(
            f"too few samples: there are {len(findings)} different ones, and it takes {FEWEST_SAMPLES}, half to "
            "calibrate on and half to check with. A hundred from where the model will work are better"
        )
    if sum(map(bool, findings.values())) < 2:
        raise InvalidArgumentError(
            f"the float model finds nothing in {'any' if not any(findings.values()) else 'all but one'} of the "
            f"{len(findings)} samples, so they prove nothing about a quantized one. Give samples that show what it "
            "is meant to find, lower --threshold, or check with `tensord inspect` how it is fed"
        )
    if reference.metadata.task == "classify" and len(set(findings.values())) == 1:
        warnings.warn(
            "the float model puts all the samples in one class, so they prove nothing about the others",
            stacklevel=1,
        )
    ordered = sorted(findings, key=findings.__getitem__, reverse=True)
    return SampleSplit(calibration=ordered[1::2], held_out=ordered[::2])


def _warn_of_doubts(result: SearchResult) -> None:
    if result.held_out.measure == "objects":
        count, things = (result.held_out.kept or 0) + (result.held_out.lost or 0), "objects"
    else:
        count, things = result.held_out.samples, "samples"
    if count < _CONVINCING_COUNT:
        warnings.warn(
            f"the agreement rests on only {count} {things}; more samples would make it surer", stacklevel=1
        )
    if result.float_ms < result.integer_ms:
        warnings.warn("on this machine the float model is the faster one", stacklevel=1)


@contextlib.contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write to the folder of {output}: {error.strerror or error}"
        ) from None


def _replace(output: Path, data: bytes, scratch: Path) -> None:
    finished = scratch / "finished"
    with finished.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if output.exists():
        shutil.copymode(output, finished)
    finished.replace(output)
