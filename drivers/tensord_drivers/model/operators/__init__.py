"""The table of operators. Each is a record of its attributes, with its shape rule and its cost as methods.

Axes, sizes and paddings that a model may compute are inputs, not attributes. Quantization belongs to tensors.
"""

from tensord_drivers.model.operators.base import *  # noqa: F403
from tensord_drivers.model.operators.elementwise import *  # noqa: F403
from tensord_drivers.model.operators.indexing import *  # noqa: F403
from tensord_drivers.model.operators.movement import *  # noqa: F403
from tensord_drivers.model.operators.weighted import *  # noqa: F403
