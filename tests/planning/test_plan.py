"""Plans against real runs of the recipe, measured by torch's profiler."""

import json
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import added_peak_bytes
from tests.support.receipts import write_rows
from tests.support.runs import IMAGE, chat, overrides, run_recipe, text, write_dataset
from tests.support.simulation import simulate_job
from tiletune.cli import main
from tiletune.config.load import compose_config
from tiletune.data.batching import micro_batches
from tiletune.tools.plan.report import job_of, make_plan

ALL = "train.trainable=[encoder,fusion,decoder]"
TWO_AT_A_TIME = "train.micro_batch_size=2", "train.activation_checkpointing=selective"
LLAMAS_VOCABULARY = {"text": {"vocab_size": 128_256}}
SHAPES = {
    "wide decoder": (2, {"text": {"hidden_size": 256, "intermediate_size": 1024}}, [ALL]),
    "large tiles": (1, {"vision": {"hidden_size": 64}}, ["model.tile_size=168"]),
    "large vocabulary": (2, LLAMAS_VOCABULARY, [ALL, "mesh.tp=2"]),
    # The tiles lift the step above the load, whose buffer is host memory and in no GPU's plan.
    "frozen vocabulary": (
        2,
        LLAMAS_VOCABULARY,
        [ALL, "mesh.tp=2", "lora.rank=4", "model.tile_size=168", "train.micro_batch_size=4"],
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    question, answer = [IMAGE, text("What is it?")], "A dog on a board. " * 4
    rows = [chat(question, answer, images=[f"2x2-{n}.png"]) for n in range(8)]
    folder = tmp_path_factory.mktemp("data")
    write_rows(folder / "pairs.jsonl", [row | {"rejected": "A cat. " * 9} for row in rows])
    return write_dataset(folder, rows, tile_size=168, distinct=True)


def simulated(pairs, ranks):
    """test_formulas.py holds the planner's formulas to this, at sizes that cannot run here."""
    config = compose_config(pairs)
    job = job_of(config, ranks)
    return simulate_job(job, job.step_config(config, 2**36))


def real_peak(pairs):
    return added_peak_bytes(lambda: run_recipe(pairs), torch.device("cpu"))


@pytest.mark.parametrize("shape", SHAPES)
def test_peak_memory_is_near_that_of_a_real_run(ranks, tiny, data, tmp_path, shape):
    size, options, settings = SHAPES[shape]
    common = ("train.precision=fp32", "train.batch_size=8", "checkpoint.every=0", *TWO_AT_A_TIME)
    pairs = overrides(tiny(**options), data, tmp_path, *common, *settings)
    predicted = simulated(pairs, size).peak_bytes
    measured = ranks(size).run(real_peak, pairs)[0]
    planned = make_plan(compose_config(pairs), size)["peak_bytes_per_rank"]
    print(f"{shape}: planned {planned:,}, simulated {predicted:,}, measured {measured:,}")
    assert predicted == pytest.approx(measured, rel=0.15)
    # On a GPU, the planner keeps 5% of the memory free.
    assert 0.95 <= planned / measured <= 2


def test_it_covers_preference_training(ranks, shallow, data, tmp_path):
    keys = (ALL, "train.objective=dpo", "train.precision=fp32", "train.batch_size=8")
    checkpoint = shallow(**SHAPES["wide decoder"][1])
    pairs = overrides(
        checkpoint, data.with_name("pairs.jsonl"), tmp_path, *keys, "checkpoint.every=0"
    )
    plan = make_plan(compose_config(pairs), 1)
    assert simulated(pairs, 1).peak_bytes == pytest.approx(
        ranks(1).run(real_peak, pairs)[0], rel=0.15
    )
    assert 1.15 < plan["estimated_seconds"] / plan["estimated_seconds_per_step"] < 1.4


def real_flops(pairs):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        run_recipe(pairs)
    return counter.get_total_flops()


def test_flops_match_torchs_counter_on_a_real_run(ranks, tiny, data, tmp_path):
    checkpoint = tiny(**SHAPES["wide decoder"][1])
    keys = ("train.batch_size=8", "checkpoint.every=0", "train.cuda_graphs=false")
    pairs = overrides(checkpoint, data, tmp_path, *keys)
    predicted = simulated(pairs, 1).work["flops"]
    # Flash kernels redo one of attention's products in backward, and the counted kernel does not.
    assert predicted == pytest.approx(ranks(1).run(real_flops, pairs)[0], rel=0.02)


def bytes_between_replicas(pairs):
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        run_recipe(pairs)
    sizes = (call.args[0].nbytes for call in all_reduce.call_args_list)
    return sum(size for size in sizes if size > 256)  # which leaves out the step's counts


@pytest.mark.parametrize(("offload", "exchanges"), [(False, 1), (True, 2)])
def test_replicas_exchange_gradients_once_a_step_unless_they_are_offloaded(
    ranks, shallow, data, tmp_path, offload, exchanges
):
    settings = ("mesh.replicate=2", f"mesh.cpu_offload={offload}", "train.micro_batch_size=2")
    pairs = overrides(
        shallow(), data, tmp_path, "train.batch_size=8", "checkpoint.every=0", *settings
    )
    plan = make_plan(compose_config(pairs), 2)
    expected = pytest.approx(exchanges * 4 * plan["trainable_parameters"], rel=0.001)
    assert ranks(2).run(bytes_between_replicas, pairs)[0] == expected
    assert plan["traffic_bytes_per_rank"]["all_reduce"] == expected


def test_a_run_that_does_not_fit_gets_settings_that_do(shallow, capsys):
    def plan(*more):
        keys = [f"checkpoint.path={shallow()}", "train.micro_batch_size=8", *more]
        main(["plan", "--gpus", "2", "--gpu-memory", "2.16", "--json", *keys])
        return json.loads(capsys.readouterr().out)

    first = plan()
    assert not first["fits"]
    second = plan(*first["suggestion"]["overrides"])
    assert second["fits"]
    assert second["peak_bytes_per_rank"] == first["suggestion"]["peak_bytes_per_rank"]


def run_on_a_small_device(pairs, budget):
    """How many samples each micro-batch held, and the peak."""
    with (
        patch("tiletune.autotune.tuner.free_bytes", lambda _: budget),
        patch.object(
            micro_batches, "pack_micro_batch", wraps=micro_batches.pack_micro_batch
        ) as pack,
    ):
        peak = real_peak(pairs)
    return [len(call.args[0]) for call in pack.call_args_list], peak


def test_auto_fills_micro_batches_as_far_as_the_memory_holds(ranks, shallow, data, tmp_path):
    options, budget = SHAPES["large tiles"][1], 48 * 2**20
    keys = ("model.tile_size=168", "train.batch_size=8", "train.activation_checkpointing=selective")
    pairs = overrides(shallow(**options), data, tmp_path, *keys, "train.precision=fp32")
    sizes, peak = ranks(1).run(run_on_a_small_device, pairs, budget)[0]
    assert sum(sizes) == 8 and 1 < max(sizes) < 8
    assert 0.4 < peak / budget <= 1


def test_advice_turns_to_qlora_when_nothing_else_fits(tiny, tmp_path):
    settings = json.loads((tiny() / "config.json").read_text())
    settings["text_config"] |= {"hidden_size": 4096, "intermediate_size": 16384}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}))
    config = compose_config([f"checkpoint.path={tmp_path}", ALL])
    plan = make_plan(config, 1, gpu_bytes=3.2 * 2**30, tokens=16)
    assert {"lora.rank=16", "model.quantize=nf4"} <= set(plan["suggestion"]["overrides"])


def gathers(pairs):
    gather = FSDPParam.init_unsharded_param
    with patch.object(FSDPParam, "init_unsharded_param", autospec=True, side_effect=gather) as spy:
        run_recipe(pairs)
    return max(Counter(id(call.args[0]) for call in spy.call_args_list).values())


def test_weights_that_stay_gathered_are_gathered_once_a_step(ranks, shallow, data, tmp_path):
    keys = ("train.batch_size=4", "train.micro_batch_size=1", "train.steps=2", "checkpoint.every=0")
    pairs = overrides(shallow(), data, tmp_path, *keys, "mesh.reshard_after_forward=false")
    assert ranks(2).run(gathers, pairs)[0] == 2
