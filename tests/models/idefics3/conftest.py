import os

import pytest

from checkpoint.errors import CheckpointError
from checkpoint.open import find_folder


@pytest.fixture(scope="session")
def smolvlm():
    """The released SmolVLM-256M. Away from CI, a machine with no network skips its tests."""
    try:
        return find_folder("HuggingFaceTB/SmolVLM-256M-Instruct", weights=True)
    except CheckpointError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
