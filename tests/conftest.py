import pytest
from hypothesis import settings

from mmcore import _native

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=_native.get_available_targets())
def target(request):
    """Run the test on each CPU target that this machine can execute."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "_forced_target", request.param)
        yield request.param
