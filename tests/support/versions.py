import pytest
import torch

shards_4_bits = pytest.mark.skipif(torch.__version__ < "2.12", reason="refused before torch 2.12")
has_lanczos = pytest.mark.skipif(torch.__version__ < "2.12", reason="Pillow gives other pixels")
