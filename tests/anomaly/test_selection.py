import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optworkers.anomaly.selection import select


@given(
    size=st.integers(1, 3000),
    distinct=st.sampled_from([1, 2, 30, 10**9]),
    is_sorted=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_select_agrees_with_sorting_and_leaves_the_values_alone(size, distinct, is_sorted, seed):
    random = np.random.default_rng(seed)
    values = random.integers(distinct, size=size) - distinct // 2 * 1.0
    values = np.sort(values) if is_sorted else values
    before, ranks = values.copy(), [0, random.integers(size), size - 1]
    found = [select(values, rank, np.empty(size)) for rank in ranks]
    assert found == np.sort(before)[::-1][ranks].tolist()
    assert (values == before).all()
