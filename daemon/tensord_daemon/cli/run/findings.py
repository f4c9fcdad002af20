"""What the model found in one picture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensord


class Findings(NamedTuple):
    kind: str
    """Their key in JSON: classes or detections."""
    answers: Sequence[tensord.Classification | tensord.Detection]
