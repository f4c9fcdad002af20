"""What is quantized, over which ranges, and the search for the layers that hurt."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tensord_daemon.quantize.layers import FileOperator, Layers, Role
from tensord_daemon.quantize.ranking import worst_first


def layers_of(**nodes):
    """Each node is its role and its inputs, and writes the tensor of its own name."""
    words = {name: text.split() for name, text in nodes.items()}
    return Layers(
        [
            FileOperator(name, role, Role[role], tuple(inputs), (name,))
            for name, (role, *inputs) in words.items()
        ]
    )


def integers(layers, without=()):
    chosen = layers.integer_nodes([index for index in layers.all if layers.nodes[index].name not in without])
    return " ".join(layers.nodes[index].name for index in sorted(chosen))


DETECTOR = layers_of(
    scaled="MULTIPLIES x",
    padded="MOVES scaled",
    stem="WEIGHS padded",
    gate="SIGMOID stem",
    silu="MULTIPLIES stem gate",
    sides="WEIGHS silu",
    logits="WEIGHS silu",
    bins="SOFTMAX sides",
    turned="MOVES bins",
    distances="WEIGHS turned",
    flat="MOVES logits",
    scores="SIGMOID flat",
    y="JOINS distances scores",
)


def test_the_normalisation_and_the_decoding_stay_in_float():
    assert integers(DETECTOR) == "padded stem gate silu sides logits"


def test_a_layer_in_float_takes_its_activation_and_its_padding_along():
    assert integers(DETECTOR, without=["stem"]) == "sides logits"


def test_a_range_leaves_out_what_no_reader_tells_apart():
    ranges = DETECTOR.useful_ranges(dict.fromkeys(DETECTOR.tensors(), (-100, 20)), {"y"})
    assert {key: ranges[key][0] for key in ("stem", "logits", "sides", "silu")} == {
        "stem": -8, "logits": -8, "sides": -100, "silu": -100,
    }  # fmt: skip


def test_an_output_keeps_its_whole_range_though_a_sigmoid_reads_it():
    ranges = DETECTOR.useful_ranges(dict.fromkeys(DETECTOR.tensors(), (-100, 20)), {"y", "logits"})
    assert ranges["logits"] == (-100, 20)


def test_a_tensor_that_is_only_joined_takes_the_common_range():
    layers = layers_of(a="WEIGHS x", b="WEIGHS a", both="JOINS a b", y="WEIGHS both")
    ranges = layers.useful_ranges(
        {"x": (0, 0), "a": (1, 2), "b": (-3, 1), "both": (-3, 2), "y": (0, 1)}, {"y"}
    )
    assert (ranges["x"], ranges["a"], ranges["b"]) == ((0, 1), (0, 2), (-3, 2))


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40, unique=True))
def test_the_layers_come_in_the_order_of_their_damage(damages):
    ranked = worst_first(list(range(len(damages))), lambda group: sum(damages[layer] for layer in group))
    assert [damages[layer] for layer in ranked] == sorted(damages, reverse=True)


def test_one_bad_layer_among_hundreds_takes_few_measurements():
    calls = itertools.count()
    assert next(worst_first(list(range(256)), lambda group: (next(calls), 77 in group)[1])) == 77
    assert next(calls) == 8 + 2 * 5
