from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord import InvalidArgumentError, QuantParams


@given(
    st.integers(-(2**20), 2**20),
    st.integers(-4, 4),
    st.integers(0, 100),
    st.sampled_from([4, 8, 16, 32]),
    st.booleans(),
)
def test_quantize_rounds_ties_away_from_zero_and_saturates(quarters, exponent, zero_point, bits, signed):
    steps = Fraction(quarters, 4)
    nearest = int(abs(steps) + Fraction(1, 2)) * (1 if steps >= 0 else -1)
    low = -(2 ** (bits - 1)) * signed
    parameters = QuantParams([2.0**exponent], [zero_point], num_bits=bits, signed=signed)
    result = parameters.quantize(float(steps) * 2.0**exponent)
    assert result == min(max(nearest + zero_point, low), low + 2**bits - 1)
    assert result.dtype == f"{'' if signed else 'u'}int{max(bits, 8)}"


def test_per_channel_parameters_run_along_their_axis():
    parameters = QuantParams([0.5, 2], [1, -1], axis=0)
    reals = np.array([[1, 2, 3], [2, 4, 6]], np.float32)
    assert parameters.quantize(reals).tolist() == [[3, 5, 7], [0, 1, 2]]
    np.testing.assert_array_equal(parameters.dequantize(parameters.quantize(reals)), reals, strict=True)
    with pytest.raises(InvalidArgumentError, match="do not fit"):
        parameters.quantize(reals.T)


@pytest.mark.parametrize(
    "arguments", [([], []), ([0], [0]), ([float("nan")], [0]), ([1], [0, 0]), ([1, 1], [0, 0]), ([1], [0], 1)]
)
def test_senseless_parameters_are_refused(arguments):
    with pytest.raises(InvalidArgumentError):
        QuantParams(*arguments)
