import json
import os
import resource
import threading
from contextlib import closing
from itertools import count
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from checkpoint.errors import CheckpointError
from checkpoint.formats.dcp.folder import open_dcp, read_weights
from checkpoint.resume.store import CheckpointStore, Restored, read_progress
from tests.checkpoint.dcp_samples import BF16, DAMAGE, DESCRIPTION, assert_same, flip_bit
from tests.checkpoint.test_durable import killed_at_operation
from tests.support.ranks import shared_mesh

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def open_store(folder, keep=2, notify=pytest.fail):
    return closing(CheckpointStore(folder, keep, DESCRIPTION, BF16, notify))


def weights_at(step):
    trained = torch.full((3, 5), float(step))
    return {"trained": trained, "also trained": -trained, "frozen": torch.arange(4096.0)}


def save_steps(folder, steps, keep=2):
    with open_store(folder, keep) as store:
        for step in steps:
            store.save(step, weights_at(step), {}, {"at": step}, frozen={"frozen"})


def restored_step(folder, notify=pytest.fail):
    weights = {name: torch.zeros_like(tensor) for name, tensor in weights_at(0).items()}
    with open_store(folder, notify=notify) as store:
        restored = store.restore(weights, {})
    assert restored.progress == {"at": restored.step}
    assert_same(weights, weights_at(restored.step))
    return restored.step


def names(folder):
    return sorted(os.listdir(folder))


def training_state(seed, replicate=1, tp=1):
    """Weights and optimizer state as FSDP and TP place them. Every size divides unevenly."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(3, 1))
    if dist.is_initialized():
        shape = (replicate, dist.get_world_size() // replicate // tp, tp)
        device = "cuda" if "nccl" in dist.get_backend() else "cpu"
        mesh = shared_mesh(device, shape, mesh_dim_names=("replicate", "shard", "tp"))
        if tp > 1:
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["replicate", "shard"] if replicate > 1 else mesh["shard"])
    weights = dict(model.named_parameters())
    state = {f"{name}.exp_avg": weight.detach().bfloat16() for name, weight in weights.items()}
    return weights, state | {"step": torch.tensor(float(seed))}


def whole(tensors):
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()
        for name, tensor in tensors.items()
    }


def save_on_mesh(folder, **mesh):
    weights, state = training_state(1, **mesh)
    with open_store(folder) as store:
        store.save(3, weights, state, {}, frozen={"1.weight", "2.bias"})


def restore_on_mesh(folder, **mesh):
    weights, state = training_state(2, **mesh)
    with open_store(folder) as store:
        assert store.restore(weights, state) == Restored(3, {})
    return whole(weights), whole(state)


MESHES = {
    "fsdp 2": (2, {}),
    "fsdp 3": (3, {}),
    "tp 2": (2, {"tp": 2}),
    "fsdp 2 x tp 2": (4, {"tp": 2}),
    "hsdp 2 x 2": (4, {"replicate": 2}),
}


@pytest.mark.parametrize("saved_on", MESHES)
def test_any_mesh_restores_what_any_mesh_saved(ranks, tmp_path, saved_on):
    size, mesh = MESHES[saved_on]
    ranks(size, gpus=True).run(save_on_mesh, tmp_path, **mesh)
    weights, state = map(whole, training_state(1))
    outcomes = [restore_on_mesh(tmp_path)]
    for size, mesh in MESHES.values():
        outcomes += ranks(size, gpus=True).run(restore_on_mesh, tmp_path, **mesh)
    for found_weights, found_state in outcomes:
        assert_same(found_weights | found_state, weights | state)
    stock_weights, stock_state = map(whole, training_state(2))
    dcp.load({**stock_weights, "state": stock_state}, checkpoint_id=tmp_path / "step-3")
    assert_same(stock_weights | stock_state, weights | state)


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_save_returns_before_the_disk_does_and_later_changes_stay_out(tmp_path, device):
    weights = {name: tensor.to(device) for name, tensor in weights_at(1).items()}
    progress, disk_answers, mkdir = {"at": 1}, threading.Event(), os.mkdir

    def slow_mkdir(*arguments):
        assert disk_answers.wait(60)
        mkdir(*arguments)

    with open_store(tmp_path) as store, mock.patch("os.mkdir", slow_mkdir):
        store.save(1, weights, {}, progress, frozen={"frozen"})
        weights["trained"].add_(1)
        progress["at"] = 2
        assert (names(tmp_path), store.failed()) == ([], False)
        disk_answers.set()
        store.wait()
    assert restored_step(tmp_path) == 1


@pytest.mark.parametrize(("keep", "kept"), [(1, [10]), (2, [9, 10]), (3, [8, 9, 10])])
def test_the_last_checkpoints_are_kept(tmp_path, keep, kept):
    save_steps(tmp_path, [7, 8, 9, 10, 10], keep)
    assert set(names(tmp_path)) == {f"step-{step}" for step in kept}
    assert restored_step(tmp_path) == 10


def test_an_empty_store_restores_nothing(tmp_path):
    with open_store(tmp_path / "new") as store:
        assert store.latest() is None
        assert store.restore(weights_at(0), {}) is None


def test_frozen_weights_are_written_twice_and_neighbours_share_no_bytes(tmp_path):
    save_steps(tmp_path, range(1, 6), keep=5)
    inodes = [(tmp_path / f"step-{n}" / "__0_1.distcp").stat().st_ino for n in range(1, 6)]
    assert inodes[0] == inodes[2] == inodes[4] != inodes[1] == inodes[3]
    flip_bit(tmp_path / "step-5" / "__0_1.distcp")
    assert restored_step(tmp_path, notify=print) == 4


def test_damage_to_frozen_weights_is_not_handed_on(tmp_path):
    with open_store(tmp_path) as store:
        for step in (1, 2, 3):
            store.save(step, weights_at(step), {}, {"at": step}, frozen={"frozen"})
            store.wait()
            if step == 1:
                flip_bit(tmp_path / "step-1" / "__0_1.distcp")
    assert restored_step(tmp_path) == 3


def test_a_file_system_without_hard_links_gets_copies(tmp_path):
    with mock.patch("os.link", side_effect=PermissionError):
        save_steps(tmp_path, [1, 2, 3])
    assert restored_step(tmp_path) == 3


def steps_resumed_after_killed_saves(root):
    resumed_from = []
    for number in count():
        folder = root / str(number)
        save_steps(folder, [1])
        if not killed_at_operation(number, save_steps, folder, [2], 1):
            break
        for path in folder.glob("step-*"):
            assert_same(read_weights(path), weights_at(read_progress(path)["at"]))
        resumed_from.append(restored_step(folder))
        assert set(names(folder)) <= {"step-1", "step-2"}
    return resumed_from


def test_a_kill_at_any_point_of_a_save_leaves_only_whole_checkpoints(ranks, tmp_path):
    [resumed_from] = ranks(1).run(steps_resumed_after_killed_saves, tmp_path)
    assert set(resumed_from) == {1, 2}
    assert resumed_from == sorted(resumed_from)


def restore_and_listen(folder):
    notes = []
    return restored_step(folder, notes.append), notes


@pytest.mark.parametrize("word", DAMAGE)
def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(ranks, tmp_path, word):
    for aside in ("damaged-step-2", "damaged-step-2.1"):
        ranks(2).run(save_steps, tmp_path, [1, 2])
        DAMAGE[word](tmp_path / "step-2" / "__1_0.distcp")
        (step, [note]), second_rank = ranks(2).run(restore_and_listen, tmp_path)
        assert (step, second_rank) == (1, (1, []))
        assert word in note.partition("step-2/__1_0.distcp")[2]
        assert f"aside as {aside}, and fell back to step-1" in note
    assert names(tmp_path) == ["damaged-step-2", "damaged-step-2.1", "step-1"]


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path):
    save_steps(tmp_path, [1, 2])
    flip_bit(tmp_path / "step-1" / ".metadata")
    (tmp_path / "step-2" / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"manifest.json is missing.*metadata is corrupt"):
        restored_step(tmp_path)
    assert names(tmp_path) == ["step-1", "step-2"]


def test_a_newer_releases_checkpoint_is_not_mistaken_for_damage(tmp_path):
    save_steps(tmp_path, [1, 2])
    rest = json.dumps({"format_version": 2})[1:]
    manifest = f'{{"checksum": "{xxhash.xxh3_128_hexdigest(rest.encode())}",\n{rest}'
    (tmp_path / "step-2" / "manifest.json").write_text(manifest)
    with pytest.raises(CheckpointError, match="Upgrade tiletune"):
        restored_step(tmp_path)
    assert names(tmp_path) == ["step-1", "step-2"]


def save_with_little_room_on_rank_one(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_store(folder, keep=1) as store:
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        store.save(2, weights_at(2), {}, {"at": 2})
        for thread in threading.enumerate():
            if thread.name == "save":
                thread.join()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert store.failed()
        with pytest.raises(CheckpointError) as raised:
            store.wait()
    return str(raised.value)


def test_a_failed_save_reaches_every_rank_and_spares_the_older_checkpoint(ranks, tmp_path):
    save_steps(tmp_path, [1])
    first, second = ranks(2).run(save_with_little_room_on_rank_one, tmp_path)
    assert first == second
    assert "__1_0.distcp: File too large" in first
    assert names(tmp_path) == ["step-1"]
    assert restored_step(tmp_path) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"other": torch.zeros(1)}, "lacks other"),
        ({"frozen": torch.zeros(2)}, r"frozen in .* has shape \(4096,\)"),
    ],
)
def test_another_models_tensors_are_refused_before_any_is_changed(tmp_path, change, message):
    save_steps(tmp_path, [1])
    weights = weights_at(0) | change
    with open_store(tmp_path) as store, pytest.raises(CheckpointError, match=message):
        store.restore(weights, {})
    assert not weights["trained"].any()


def test_another_dtype_is_restored_only_if_nothing_is_rounded(tmp_path):
    save_steps(tmp_path, [1])
    weights = weights_at(0) | {"trained": torch.zeros(3, 5).bfloat16()}
    with open_store(tmp_path) as store:
        store.restore(weights, {})
        assert_same(weights, weights_at(1) | {"trained": torch.ones(3, 5).bfloat16()})
        with pytest.raises(CheckpointError, match=r"frozen in .* would be rounded"):
            store.restore(weights | {"frozen": torch.zeros(4096).bfloat16()}, {})


def save_a_pending_sum(folder):
    mesh = shared_mesh("cpu", (2,))
    weights = {"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}
    with open_store(folder) as store, pytest.raises(CheckpointError, match="sum is placed as"):
        store.save(1, weights, {}, {})


def test_a_partial_tensor_is_refused(ranks, tmp_path):
    ranks(2).run(save_a_pending_sum, tmp_path)
    assert names(tmp_path) == []


def test_a_lora_checkpoint_gives_its_weights_but_is_no_model(tmp_path):
    weights = {"decoder.layers.0.attn.q_proj.lora_a.weight": torch.randn(2, 8)}
    with open_store(tmp_path) as store:
        store.save(4, weights, {"step": torch.tensor(4.0)}, {"lora": {"rank": 2}})
    assert_same(read_weights(tmp_path / "step-4"), weights)
    assert read_progress(tmp_path / "step-4") == {"lora": {"rank": 2}}
    with pytest.raises(CheckpointError, match="LoRA run"):
        open_dcp(tmp_path / "step-4")
