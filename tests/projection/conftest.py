import pytest

from optworkers._jit.first_call import always_compiled


@pytest.fixture(autouse=True, scope="module")
def _compiled_even_on_an_empty_cache():
    with always_compiled():
        yield
