import pytest

from tests.ingestion.markets.settler import NO_FEES, Settler


@pytest.fixture
def settings(configure):
    return configure(NO_FEES)


@pytest.fixture
def settle(store, settings, logs):
    return Settler(store, settings, logs)
