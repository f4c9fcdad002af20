"""Whether callers can share a model's instance, and its runs, without seeing anything of each other."""

from contextlib import closing

import numpy as np

from tensord_daemon.worker.instances import ManagedInstance, drivers_own_arrays
from tensord_daemon.worker.trials import samples
from tensord_daemon.worker.trials.samples import Arrays, answer, identical
from tensord_drivers import Program
from tensord_shm.errors import DeviceUnavailableError

_ROUNDING = 0.02
"""How far a row's answer in a batch may be from its answer alone, for which a runtime may use other kernels."""
_ROW_VALUES = (
    *(samples.FRACTIONS, samples.ZEROS, samples.PIXELS),
    *(samples.SIGNED, samples.HUGE, samples.NOT_NUMBERS),
)


def keeps_state_in_outputs(program: Program, signature: int) -> bool:
    """Whether the driver returns arrays of its own that the worker cannot clear for the next caller.

    That is so if they are read-only, or if clearing them changes the next answer, as it does when they are
    views of a table. Such a program is treated as one with state, so that no two callers share an instance.
    """
    if program.defines_outputs:
        return False
    with closing(ManagedInstance(program, signature, shared=True)) as instance:
        for values in (samples.ZEROS, samples.SIGNED, samples.FRACTIONS):
            buffers = samples.default_sample(instance.signature, values)
            try:
                with instance.results(buffers) as results:
                    first, own = (
                        [np.array(result) for result in results],
                        drivers_own_arrays(results, buffers),
                    )
                    if not own or not all(array.flags.writeable for array in own):
                        return bool(own)
                with instance.results(buffers) as results:
                    if not identical(first, list(results)):
                        return True
            except DeviceUnavailableError:
                raise
            except Exception:  # The model refuses these inputs.
                continue
    return False


def merging_obstacle(program: Program, signature: int, rows: int) -> str:
    """Why runs must not be merged into batches of this many rows, or "" if samples show each row to stand alone."""
    with closing(ManagedInstance(program, signature, shared=True)) as instance:
        for shapes in samples.shapes_to_try(instance.signature):
            one_row = [(1, *shape[1:]) for shape in shapes]
            inputs = [samples.make_inputs(instance.signature, one_row, values) for values in _ROW_VALUES]
            answered = [(row, outputs) for row in inputs if (outputs := answer(instance, row)) is not None]
            # Rows that all get the same answer could be mixed without a trace.
            if any(not identical(outputs, answered[0][1]) for _, outputs in answered):
                return _compare_batches(instance, answered, rows)
    return "no sample inputs could show that the model keeps the rows of a batch apart"


def _compare_batches(instance: ManagedInstance, answered: list[tuple[Arrays, Arrays]], rows: int) -> str:
    """`answered` has the inputs of single rows, each with the outputs that it got alone.

    A row in the same place of a batch of the same size goes through the same arithmetic. So its answer
    among other rows must be, to the last bit, its answer among copies of itself.
    """

    def batch_of(kinds: list[int]) -> Arrays | None:
        stacked = [np.concatenate(port) for port in zip(*(answered[kind][0] for kind in kinds), strict=True)]
        outputs = answer(instance, stacked)
        return outputs if outputs and all(output.shape[:1] == (rows,) for output in outputs) else None

    no_rows = "the model does not answer a batch with one row of each output for each row of its inputs"
    mixes = "in this model one row of a batch changes the answer for another"
    among_copies = []
    for kind in range(len(answered)):
        if (outputs := batch_of([kind] * rows)) is None:
            return no_rows
        among_copies.append(outputs)
    for output, alone in zip(among_copies[0], answered[0][1], strict=True):
        if any(samples.deviation(output[row : row + 1], alone) > _ROUNDING for row in range(rows)):
            return mixes
    for first in range(len(answered)):
        kinds = [(first + row) % len(answered) for row in range(rows)]
        if (outputs := batch_of(kinds)) is None:
            return no_rows
        for row, kind in enumerate(kinds):
            if not identical([out[row] for out in outputs], [out[row] for out in among_copies[kind]]):
                return mixes
    return ""
