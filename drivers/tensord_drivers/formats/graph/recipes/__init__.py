"""How each operation of a built graph is made of TFLite operators."""

from tensord_drivers.formats.graph.call import GraphRecipe
from tensord_drivers.formats.graph.recipes import (
    elementwise,
    indexing,
    movement,
    reductions,
    spatial,
    weighted,
)

RECIPES: dict[str, GraphRecipe] = {
    **elementwise.RECIPES,
    **indexing.RECIPES,
    **movement.RECIPES,
    **reductions.RECIPES,
    **spatial.RECIPES,
    **weighted.RECIPES,
}
