import pytest


@pytest.fixture(scope="package", autouse=True)
def ranks_of_their_own(rank_groups):
    """These tests change their ranks' dispatcher, and all others need the stock one."""
    yield
    for group in rank_groups.values():
        group.close()
