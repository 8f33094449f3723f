import pytest

from support.variants import TESTED_VARIANTS, built


@pytest.fixture(params=TESTED_VARIANTS)
def variant(request):
    return built(request.param)
