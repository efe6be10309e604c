"""The 11B and the 90B: our files, with holes for values, against each owner's meta-device model."""

import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from llama_models.llama3.args import ModelArgs
from llama_models.llama3.multimodal.model import CrossAttentionTransformer
from safetensors import safe_open
from torchtune.models.llama3_2_vision import llama3_2_vision_11b, llama3_2_vision_90b
from transformers import MllamaConfig, MllamaForConditionalGeneration

from checkpoint.formats.hf.folder import create_hf
from checkpoint.open import describe
from checkpoint.storage.regions import write_slices
from tests.support.meta_reference import model_parallel_group
from tests.support.released import TEXT_90B
from tiletune.models.mllama.native.meta import create_meta, open_meta
from tiletune.models.mllama.native.torchtune import create_torchtune, open_torchtune
from tiletune.models.mllama.runtimes import compatibility_notice
from tiletune.models.registry import family_of, tensor_shapes

ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture(autouse=True)
def remove_sparse_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture(params=["11B", "90B"])
def size(request):
    return request.param


@pytest.fixture
def config(size):
    text = {"rope_scaling": dict(ROPE), **(TEXT_90B if size == "90B" else {})}
    return MllamaConfig(text_config=text, vision_config={"image_size": 560})


@pytest.fixture
def spec(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    config.save_pretrained(folder)
    return describe(str(folder)).spec


def bfloat16(spec):
    return dict.fromkeys(tensor_shapes(spec), torch.bfloat16)


def shapes_of(state):
    return {key: tuple(tensor.shape) for key, tensor in state.items()}


def test_hugging_face(size, config, spec, tmp_path):
    create_hf(tmp_path, spec, bfloat16(spec))
    stored = {}
    for path in tmp_path.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            stored |= {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    with torch.device("meta"):
        expected = shapes_of(MllamaForConditionalGeneration(config).state_dict())
    ours = {
        family_of(spec).module_key(name): stored[family_of(spec).file_key(name)]
        for name in tensor_shapes(spec)
    }
    assert ours == expected
    totals = json.loads((tmp_path / "model.safetensors.index.json").read_text())["metadata"]
    released = {"11B": (906, 2 * 10_670_220_835), "90B": (1494, 2 * 88_593_355_323)}
    assert (len(stored), totals["total_size"]) == released[size]


def test_meta(size, spec, tmp_path):
    create_meta(tmp_path, spec, bfloat16(spec), shards=None)
    (tmp_path / "tiletune.json").unlink()
    description = describe(str(tmp_path))
    assert description.spec == replace(spec, numerics="meta")
    assert compatibility_notice(spec, "meta") is None

    params = json.loads((tmp_path / "params.json").read_text())
    shards = sorted(tmp_path.glob("*.pth"))
    with (
        model_parallel_group(),
        patch("torch.distributed.get_world_size", lambda group=None: len(shards)),
        # fairscale allocates on the CPU whatever the device. Untouched, that costs no memory.
        patch("fairscale.nn.model_parallel.layers._initialize_affine_weight"),
        torch.device("meta"),
    ):
        expected = shapes_of(CrossAttentionTransformer(ModelArgs(**params)).state_dict())
    state = torch.load(shards[-1], map_location="meta")
    assert shapes_of(state) == expected
    released = {"11B": (1, 907, 10_629_184_035, 1024), "90B": (8, 1495, 11_101_233_595, 4096)}
    parameters = sum(tensor.numel() for tensor in state.values())
    assert (len(shards), len(state), parameters, params["multiple_of"]) == released[size]
    if size == "11B":
        assert open_meta(description).dtypes == bfloat16(spec)


def test_torchtune(size, spec, tmp_path):
    blocks = create_torchtune(tmp_path, spec, bfloat16(spec))
    (tmp_path / "tiletune.json").unlink()
    description = describe(str(tmp_path))
    assert description.spec == replace(spec, numerics="meta")
    assert compatibility_notice(spec, "torchtune") is None
    with torch.device("meta"):
        model = (llama3_2_vision_11b if size == "11B" else llama3_2_vision_90b)(image_size=560)
    state = torch.load(tmp_path / "model.pt", map_location="meta")
    assert shapes_of(state) == shapes_of(model.state_dict())

    # Far beyond 4 GB, where the archive needs 64-bit offsets.
    box, values = (slice(0, spec.text.hidden_size),), torch.randn(spec.text.hidden_size).bfloat16()
    write_slices(blocks["decoder.norm.scale"], box, values)
    assert torch.equal(open_torchtune(description).read("decoder.norm.scale", box), values)
    stored = torch._C.PyTorchFileReader(str(tmp_path / "model.pt"))
    record = stored.get_record(f"data/{list(state).index('decoder.norm.scale')}")
    assert record == values.view(torch.uint8).numpy().tobytes()
