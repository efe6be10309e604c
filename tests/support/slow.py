import os

import pytest

slow = pytest.mark.skipif(not os.environ.get("TILETUNE_TEST_SLOW"), reason="takes minutes")
