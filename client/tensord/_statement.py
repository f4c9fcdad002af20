"""The keywords with which a caller says what a model wants."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from tensord._answers import DECODERS
from tensord._preprocess import check_wishes, numbers
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.labels import Labels, labels_from, read_labels
from tensord_shm.protocol.frames import check_choice
from tensord_shm.protocol.framing import MAX_REQUEST_BYTES
from tensord_shm.protocol.metadata import Statement
from tensord_shm.text import size

KEYWORDS = ("labels", "mean", "scale", "channel_order", "fit", "pad", "decoder")
_MAX_BYTES = MAX_REQUEST_BYTES - (64 << 10)
"""The rest is for the model's parts and options."""


def statement_of(keywords: Mapping[str, Any], sidecar: str | None = None) -> Statement:
    """From those of KEYWORDS that are there and not None."""
    labels, mean, scale, channel_order, fit, pad, decoder = map(keywords.get, KEYWORDS)
    check_wishes(fit, channel_order, pad)
    if decoder is not None:
        check_choice("decoder", decoder, DECODERS)
    statement = Statement(
        labels=None if labels is None else _labels(labels),
        mean=None if mean is None else numbers("mean", mean),
        scale=None if scale is None else numbers("scale", scale),
        channel_order=channel_order,
        fit=fit,
        pad=None if pad is None else int(pad),
        decoder=decoder,
        sidecar=sidecar,
    )
    if labels is not None and (nbytes := len(msgspec.json.encode(statement))) > _MAX_BYTES:
        raise InvalidArgumentError(
            f"the labels take {size(nbytes)}, and one request carries {size(_MAX_BYTES)}; "
            f"serve the model with them under [models.NAME], or look the names up by index"
        )
    return statement


def _labels(labels: object) -> Labels:
    if isinstance(labels, str | os.PathLike):
        return read_labels(labels)
    if isinstance(labels, bytes) or not isinstance(labels, Iterable):
        raise InvalidArgumentError(f"labels is a list of names or the path of a file, not {labels!r:.80}")
    return labels_from(labels if isinstance(labels, Mapping) else list(labels))
