import pytest

from tests.released import homes


@pytest.fixture(scope="module", params=homes.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module", params=homes.DATABASES)
def home(request, release, tmp_path_factory):
    """A copy of a frozen home, which the tests of one module share."""
    postgres = request.getfixturevalue("postgres") if request.param == "postgres" else None
    return homes.thaw(release, tmp_path_factory.mktemp("released"), postgres)
