"""The GPU benchmark, on a CPU with tiny models."""

import json
import re
import shutil
import sys
import time
from contextlib import closing, suppress
from unittest.mock import Mock

import psutil
import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu import peer, runs
from benchmarks.gpu.flops import flops_per_sample, peak_tflops
from benchmarks.gpu.inputs import Inputs, write_checkpoints, write_dataset, write_settings
from benchmarks.gpu.process import Process, Record, RunError
from benchmarks.gpu.report import Report
from benchmarks.gpu.runs import Result, result_of
from benchmarks.gpu.workloads import BATCH_SIZE, PREDICTIONS, WORKLOADS, Case, Steps
from checkpoint.open import describe
from tiletune.config.schema import DataConfig
from tiletune.data.chat.template import today
from tiletune.data.dataset import open_dataset
from tiletune.data.processor import Processor

GIB = 2**30


def table_rows(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    return [line.strip("| ").split(" | ") for line in lines[2:]]


def without_weights(checkpoint, folder):
    return shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def unpadded(batch, processor):
    """The tokens of a batch of one row."""
    return batch["input_ids"][batch["input_ids"] != processor.tokenizer.pad_token_id]


def test_both_sides_get_the_same_loss_and_a_crashed_peer_loses_no_row(idefics3, tmp_path, capfd):
    settings = without_weights(idefics3("smolvlm"), tmp_path / "settings")
    (tmp_path / "unsloth.py").write_text("raise RuntimeError('no GPU')")
    before = sorted(tmp_path.rglob("*"))
    flags = ["--workloads=smolvlm-256px", "--steps=1", f"--checkpoints=smolvlm={settings}"]
    assert benchmark.main([*flags, f"--scratch={tmp_path}", f"--peer-pythonpath={tmp_path}"]) == 0
    out, err = capfd.readouterr()
    theirs, ours = map(float, re.findall(r"first loss ([\d.]+)", out))
    assert ours == pytest.approx(theirs, abs=2e-5)
    [[_, our_rate, their_rate, unsloth, ratio, mfu, *_]] = table_rows(out)
    expected = float(our_rate) / float(their_rate)
    assert float(ratio.rstrip("x")) == pytest.approx(expected, rel=0.02, abs=0.01)
    assert unsloth == mfu == "-"
    assert "- Unsloth is skipped, since importing it failed" in out
    assert "RuntimeError: no GPU" in err
    assert sorted(p for p in tmp_path.rglob("*") if "__pycache__" not in p.parts) == before


@pytest.mark.parametrize("name", ["gemma3-4b-lora", "qwen3-vl-8b-lora"])
def test_both_sides_adapt_the_same_layers_and_get_the_same_loss(name, request, monkeypatch):
    model = WORKLOADS[name].model
    folder, kept = request.getfixturevalue(model.replace("-", "_"))(), {}

    def run_both(workload, case, inputs, output_dir, timeout):
        job = {"checkpoint": str(inputs.checkpoint), "dataset": str(inputs.dataset), "steps": 1}
        job |= {"load_in_4bit": False, "batch_size": BATCH_SIZE, "cases": [case.peer_settings]}
        _, kept["theirs"] = peer.run(job)  # in this process, which has done the slow imports
        kept["ours"] = runs.run_tiletune(workload, case, inputs, output_dir, timeout)
        kept["adapter"] = load_file(next(output_dir.rglob("adapter_model.safetensors")))
        return kept["ours"]

    monkeypatch.setattr(benchmark, "run_tiletune", run_both)
    monkeypatch.setattr(peer, "_WORKERS", 0)
    flags = [f"--workloads={name}", f"--checkpoints={model}={folder}", "--steps=1", "--peers"]
    assert benchmark.main(flags) == 0
    assert kept["ours"].first_loss == pytest.approx(kept["theirs"]["loss"], abs=2e-5)
    theirs = get_peft_model_state_dict(peer.load_model(str(folder), load_in_4bit=False))
    # An adapter also names SigLIP's layers as older versions of transformers do.
    assert {key.replace(".vision_model.", ".") for key in kept["adapter"]} == theirs.keys()


@pytest.mark.parametrize(("model", "image_tokens"), [("gemma3", 256), ("qwen3-vl", 53 * 69)])
def test_the_largest_page_has_the_released_resolution_and_is_not_cut(model, image_tokens, tmp_path):
    settings, dataset = write_settings(tmp_path, model), write_dataset(tmp_path, "pages", 2)
    row = json.loads(dataset.read_text().splitlines()[1])  # 1700 x 2200 px
    row |= {"question": " ".join(["total"] * 40), "answer": " ".join(["amount"] * 200)}
    dataset.write_text(json.dumps(row))
    processor, config = AutoProcessor.from_pretrained(settings), DataConfig(path=str(dataset))
    theirs = unpadded(peer.collate(processor, tmp_path, [row]), processor).tolist()
    ours = Processor(describe(str(settings)), config, today()).prepare(open_dataset(config)[0])
    assert list(ours.tokens) == theirs
    assert theirs.count(AutoConfig.from_pretrained(settings).image_token_id) == image_tokens
    assert len(theirs) - image_tokens - 240 in range(16)  # a token per word, and the template


def test_random_norms_of_gemma_scale_by_about_one(gemma3, tmp_path):
    given = {"gemma3": without_weights(gemma3(), tmp_path / "settings")}
    folder = write_checkpoints(tmp_path, {"gemma3"}, given)["gemma3"]
    model = AutoModelForImageTextToText.from_pretrained(folder)
    norms = [module for module in model.modules() if type(module).__name__.endswith("Norm")]
    assert {type(norm).__name__ for norm in norms} == {"LayerNorm", "Gemma3RMSNorm"}
    for norm in norms:
        signs = torch.tensor([1, -1], dtype=model.dtype).repeat(len(norm.weight) // 2)
        assert torch.allclose(norm(signs), signs, atol=0.1)


@pytest.mark.parametrize("argument", ["gemma=.", "gemma3", "gemma3=", "."])
def test_a_checkpoint_needs_a_known_model_and_a_folder(argument, capsys):
    with pytest.raises(SystemExit):
        benchmark.parse_arguments(["--checkpoints", argument])
    assert "MODEL is one of smolvlm, llama, gemma3, qwen3-vl" in capsys.readouterr().err


def test_a_failure_of_tiletune_is_shown_and_sets_the_status(idefics3, monkeypatch, capfd):
    monkeypatch.setattr(runs, "_TILETUNE", [sys.executable, "-c", "raise SystemExit('broken')"])
    flags = [
        "--workloads=smolvlm-256px",
        "--steps=1",
        f"--checkpoints=smolvlm={idefics3('smolvlm')}",
    ]
    assert benchmark.main([*flags, "--peers"]) == 1
    out, err = capfd.readouterr()
    assert "tiletune failed: exit status 1" in out
    assert "broken" in err


def test_a_peer_passes_over_a_setting_that_runs_out_of_memory(shallow, tmp_path, monkeypatch):
    def train(model, processor, job, micro_batch_size, real=peer.train):
        if micro_batch_size == 4:
            raise torch.OutOfMemoryError
        return real(model, processor, job, micro_batch_size)

    monkeypatch.setattr(peer, "train", train)
    monkeypatch.setattr(peer, "_WORKERS", 0)
    job = {"checkpoint": str(shallow()), "dataset": str(write_dataset(tmp_path, "crops", 4))}
    job |= {"load_in_4bit": False, "batch_size": 4, "steps": 1}
    cases = [[(4, False), (2, False)], [(1, True), (2, True)]]
    _, out_of_memory, first, second = peer.run(job | {"cases": cases})
    assert out_of_memory == {"event": "out of memory"}
    # Neither the micro-batch size nor the earlier case's update changes the first loss.
    assert second["loss"] == pytest.approx(first["loss"], rel=1e-6)


def test_a_peers_start_up_counts_its_imports_but_not_its_wait(tmp_path, monkeypatch):
    def step(time):
        return Record(time, {"loss": 1.0, "peak_memory_bytes": GIB})

    imported, loaded, out_of_memory = Record(7, {"seconds": 7}), Record(105, {}), Record(106, {})
    records = iter([imported, loaded, out_of_memory, step(109), step(111), out_of_memory])

    class Scripted:
        def __init__(self, *_, **__): ...
        def send(self, job): ...
        def records(self, timeout):
            return records

    monkeypatch.setattr(runs, "Process", Scripted)
    workload = WORKLOADS["11b-qlora"].with_timed_steps(1)
    waiting = runs.Peer("transformers", workload, tmp_path / "peer", sys.executable, "")
    assert waiting.wait_for_imports(1)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: 100)  # its turn comes
        (case, result), (_, nothing) = waiting.run(Inputs(tmp_path, tmp_path), 1)
    assert result == Result([2], GIB, 7 + 5 + 3, 1.0, case.peer_settings[1])
    assert nothing is None


def test_only_the_timed_steps_set_the_rate():
    records = [Record(t, {"loss": t, "peak_memory_bytes": 1}) for t in (30, 40, 41, 44, 44.1)]
    result = result_of(records, Steps(warmup=2, timed=2), started=10)
    assert result.samples_per_second == 2 * 16 / 4
    assert (result.seconds_to_first_step, result.first_loss) == (20, 30)


def test_the_ratio_is_over_the_faster_peer_and_mfu_counts_the_same_flops():
    case = Case("Pages", ())
    report = Report([case])
    report.add(case, "tiletune", Result([2], 3 * GIB, 10, 1.0))
    report.add(case, "transformers", Result([8], 4 * GIB, 20, 1.0))
    report.add(case, "Unsloth", Result([4], 5 * GIB, 30, 2.0))
    markdown = report.markdown({case: 5e12}, peak_tflops=100)
    assert table_rows(markdown) == [
        [
            "Pages",
            "8",
            "2",
            "4",
            "2.00x",
            "40.0% / 10.0% / 20.0%",
            "3.0 / 4.0 / 5.0",
            "10 / 20 / 30",
        ]
    ]
    assert re.findall(r"first loss of (\w+)", markdown) == ["Unsloth"]


def test_the_flops_are_twice_what_torch_counts_in_transformers_forward(idefics3, tmp_path):
    folder, dataset = idefics3("smolvlm"), write_dataset(tmp_path, "crops", 1)
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    row = json.loads(dataset.read_text())
    processor = AutoProcessor.from_pretrained(folder)
    batch = peer.collate(processor, tmp_path, [row])
    labels = int((batch.pop("labels") >= 0).sum())
    batch["input_ids"] = unpadded(batch, processor)[None]
    with FlopCounterMode(display=False) as counter:
        model(**batch, logits_to_keep=labels)
    text, tokens = model.config.text_config, batch["input_ids"].numel()
    masked = 2 * tokens**2 * text.hidden_size * text.num_hidden_layers  # eager computes it too
    expected = 2 * (counter.get_total_flops() - masked)
    assert flops_per_sample(Inputs(folder, dataset)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpus_peak_is_found_by_its_name(name, peak):
    assert peak_tflops(name) == peak


def test_a_process_that_hangs_is_ended_with_its_workers(tmp_path):
    (tmp_path / "run").mkdir()
    script = 'sleep 600 & echo "{\\"worker\\": $!}" > run/metrics.jsonl; wait'
    with closing(Process(["sh", "-c", script], tmp_path / "run", cwd=tmp_path)) as process:
        worker = psutil.Process(next(process.records(60)).values["worker"])
        with pytest.raises(RunError, match=r"stopped after 0\.1 s"):
            list(process.records(0.1))
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 60
        while worker.status() != psutil.STATUS_ZOMBIE:  # a container's init may never reap it
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("name", "unsloth_fits", "ran"),
    [("11b-lora", True, 1), ("11b-lora", False, 2), ("smolvlm", True, 2)],
)
def test_transformers_is_left_out_only_where_unsloth_is_known_to_lead(name, unsloth_fits, ran):
    workload, result = WORKLOADS[name], Result([1.0], GIB, 1.0, 1.0)
    peers = [Mock(workload=workload) for _ in range(2)]
    peers[0].name, peers[1].name = "Unsloth", "transformers"
    peers[0].run.return_value = [(workload.cases[0], result if unsloth_fits else None)]
    peers[1].run.return_value = [(workload.cases[0], result)]
    benchmark.run_peers(peers, {workload: None}, Report(workload.cases), 9, only_the_faster=True)
    assert sum(own.run.called for own in peers) == ran
    assert all(own.close.called for own in peers)


def test_a_prediction_workload_prints_both_speeds(idefics3, monkeypatch, capfd):
    name = "predict-smolvlm-256px"
    monkeypatch.setitem(PREDICTIONS, name, PREDICTIONS[name]._replace(rows=3))
    assert (
        benchmark.main([f"--workloads={name}", f"--checkpoints=smolvlm={idefics3('smolvlm')}"]) == 0
    )
    assert re.search(r"crops\. Rows per second: tiletune .* 3 of 3", capfd.readouterr().out)
