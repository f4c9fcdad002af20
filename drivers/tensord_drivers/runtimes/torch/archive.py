"""Opening the file that `torch.export.save` wrote."""

import io
import json
import logging
import threading
import zipfile
from typing import Any

import torch
from torch.utils import _pytree as pytree

_OPENING = threading.Lock()
"""PyTorch keeps its deserialiser in a global variable."""
_PROGRAM_MEMBERS = ("models/model.json", "serialized_exported_program.json")


def open_program(file: io.BytesIO) -> Any:
    """The `ExportedProgram`. Raises whatever PyTorch does."""
    log, causes = logging.getLogger("torch.export"), _LoggedErrors()
    with _OPENING:
        for name in _result_classes(file) - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys():
            _register_stand_in(name)
        file.seek(0)
        log.addFilter(causes)
        try:
            return torch.export.load(file)
        except RuntimeError as error:
            raise causes.latest or error from None
        finally:
            log.removeFilter(causes)


class _LoggedErrors(logging.Filter):
    """PyTorch logs why it cannot load a program, and raises an error that only points to the log."""

    latest: BaseException | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info:
            self.latest = record.exc_info[1]
        return not record.exc_info


def _result_classes(file: io.BytesIO) -> set[str]:
    """The names of the containers in which the program's modules return their tensors."""
    archive, names = zipfile.ZipFile(file), set()
    for member in archive.namelist():
        if member.endswith(_PROGRAM_MEMBERS):
            for call in json.loads(archive.read(member))["graph_module"]["module_call_graph"]:
                if call["signature"]:
                    json.loads(
                        call["signature"]["out_spec"], object_hook=lambda node: names.add(node.get("type"))
                    )
    return {name for name in names if name}


def _register_stand_in(name: str) -> None:
    """For a class of another library, such as Transformers' `ModelOutput`. Only the tensors in it matter."""

    class StandIn:
        def __init__(self, children: Any, context: Any) -> None:
            self.flattened = list(children), context

    pytree.register_pytree_node(
        StandIn,
        lambda container: container.flattened,
        StandIn,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
    )
