"""The same run gives the same curves and the same export on every mesh."""

import pytest
import torch

from tests.checkpoint.test_sharded import counted
from tests.support.oracle import load_transformers, read_rows, token_mean_loss
from tests.support.runs import ROWS, metrics, overrides, run_recipe, stored_tensors, write_dataset

MESHES = {
    "FSDP 2": (2, "train.micro_batch_size=1"),
    "FSDP 3": (3, "train.micro_batch_size=2"),
    "TP 2": (2, "mesh.tp=2", "train.micro_batch_size=2"),
    "2x2": (4, "mesh.tp=2", "train.micro_batch_size=1"),
    "HSDP": (4, "mesh.replicate=2"),
    "replicas": (2, "mesh.replicate=2", "train.micro_batch_size=1"),
}
# In file order, step 1 leaves ranks with text alone, and step 3 has one sample for all of them.
RUN = ("data.shuffle=false", "train.steps=5", "model.tile_size=42", "validation.every=2")
KINDS = {
    "default": (),
    "everything": ("train.trainable=[encoder,fusion,decoder]", "optimizer.weight_decay=0.1"),
    "lora": ("train.trainable=[encoder,fusion,decoder]", "lora.rank=3"),
}


@pytest.fixture(scope="module")
def train(ranks, tiny, shallow, tmp_path_factory):
    data, done = write_dataset(tmp_path_factory.mktemp("data"), tile_size=42), {}

    def run(kind, size, *settings):
        key = kind, size, settings
        if key not in done:
            source = tiny() if kind == "everything" else shallow()
            output = tmp_path_factory.mktemp("run")
            keys = (f"validation.path={data}", *RUN, *settings, *KINDS[kind])
            ranks(size).run(run_recipe, overrides(source, data, output, *keys))
            done[key] = output
        return done[key]

    return run


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        *(("everything", mesh) for mesh in MESHES),
        *(("lora", mesh) for mesh in ("FSDP 2", "TP 2", "2x2", "replicas")),
        *(("default", mesh) for mesh in ("FSDP 3", "TP 2")),
    ],
)
def test_curves_equal_those_of_one_rank(train, kind, mesh):
    size, *settings = MESHES[mesh]
    alone = train(kind, 1, "train.micro_batch_size=3")
    bin_pack = train(kind, size, *settings)
    assert metrics(alone, "samples") == [3, 3, 1, 3, 3]
    for key in ("loss", "grad_norm", "val_loss"):
        assert metrics(bin_pack, key) == pytest.approx(metrics(alone, key), abs=1e-4, rel=0), key


@pytest.mark.parametrize("mesh", ["FSDP 3", "2x2"])
@pytest.mark.parametrize("grid", [True, False])
def test_resized_tables_equal_one_process_bit_for_bit(ranks, shallow, tmp_path, mesh, grid):
    data = write_dataset(tmp_path / "data")
    size, *settings = MESHES[mesh]
    resize = ("train.steps=0", "model.tile_size=70", "model.max_tiles=6")
    checkpoint = shallow(grid=grid)
    ranks(1).run(run_recipe, overrides(checkpoint, data, tmp_path / "one", *resize))
    ranks(size).run(run_recipe, overrides(checkpoint, data, tmp_path / "many", *resize, *settings))
    one, many = (stored_tensors(tmp_path / name / "final") for name in ("one", "many"))
    torch.testing.assert_close(many, one, atol=0, rtol=0)
    load_transformers(tmp_path / "many" / "final")


def count_writes(pairs):
    with counted("pwritev") as written:
        run_recipe(pairs)
    return len(written)


def test_larger_tables_take_no_more_writes_to_export(ranks, shallow, tmp_path):
    """Four ranks hold a grid of two rows by channels, which lie interleaved in the file."""
    checkpoint, data, counts = shallow(), write_dataset(tmp_path / "data"), []
    for size in (42, 140):
        resize = ("train.steps=0", f"model.tile_size={size}", "model.max_tiles=2")
        pairs = overrides(checkpoint, data, tmp_path / str(size), *resize)
        counts.append(sum(ranks(4).run(count_writes, pairs)))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"dtype": torch.bfloat16, "shard_size": "50KB"}, ("mesh.tp=2", "train.precision=bf16")),
        ({"grid": False}, ("train.precision=bf16",)),
    ],
)
def test_no_steps_and_no_resize_export_the_source_bit_for_bit(
    ranks, shallow, tmp_path, options, settings
):
    checkpoint, data = shallow(**options), write_dataset(tmp_path / "data")
    ranks(4).run(run_recipe, overrides(checkpoint, data, tmp_path, "train.steps=0", *settings))
    exported, source = stored_tensors(tmp_path / "final"), stored_tensors(checkpoint)
    torch.testing.assert_close(exported, source, atol=0, rtol=0)


def test_training_follows_torch_adamw_on_transformers(ranks, tiny, tmp_path):
    checkpoint, data = tiny(grid=False), write_dataset(tmp_path / "data")
    settings = ("train.trainable=[encoder,fusion,decoder]", "train.steps=4", "optimizer.warmup=0.5")
    pairs = overrides(checkpoint, data, tmp_path, f"train.batch_size={len(ROWS)}", *settings)
    ranks(2).run(run_recipe, pairs)
    assert metrics(tmp_path, "lr") == pytest.approx([5e-4, 1e-3, 1e-3, 5.5e-4])

    model, processor = load_transformers(checkpoint)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for row in metrics(tmp_path):
        loss = token_mean_loss(model, processor, read_rows(data))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (row["loss"], row["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), abs=1e-4
        )
        optimizer.param_groups[0]["lr"] = row["lr"]
        optimizer.step()
        optimizer.zero_grad()
    exported, _ = load_transformers(tmp_path / "final")
    trained, ours = (token_mean_loss(m, processor, read_rows(data)) for m in (model, exported))
    assert ours.item() == pytest.approx(trained.item(), abs=1e-4)


@pytest.mark.parametrize("mesh", ["FSDP 2", "TP 2"])
def test_bf16_tracks_fp32(train, mesh):
    size, *settings = MESHES[mesh]
    exact = metrics(train("lora", 1, "train.micro_batch_size=3"), "loss")
    rounded = metrics(train("lora", size, *settings, "train.precision=bf16"), "loss")
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=2**-7)  # one step of bf16's precision
