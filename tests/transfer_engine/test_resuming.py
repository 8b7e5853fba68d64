"""Real processes: killed ones, and several under torchrun."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import processes
from transfer_engine import Bundle
from transfer_engine.training.checkpoints import FOLDER

DATA = ["distill", "--labelled", "labelled", "--transfer", "photos", "--test", "test", "--views", 3]
LAUNCHER = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def curves(folder):
    return [stage["curves"] for stage in Bundle.open(folder).stages]


def test_a_killed_run_resumes_exactly(cli, task, quick):
    arguments = [*DATA, *quick, "--epochs", 25, "--finetune-epochs", 100]
    whole = cli.json(*arguments, "--out", "whole")
    for stage in ("Distilling", "Training on the labels"):
        settings = {"transfer_engine.training.loop.CHECKPOINT_SECONDS": 0}
        process = processes.start(processes.command, [*arguments, "--out", "killed"], settings)
        processes.wait_until(lambda stage=stage: any(Path("killed", FOLDER).glob(f"*/{stage}.safetensors")))
        process.kill()
        process.join()
        assert not Path("killed/bundle.json").exists()

    steps = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cli.progress._status", lambda progress, _: steps.append(progress) or "")
        resumed = cli.json(*arguments, "--out", "killed")
    assert resumed["checksums"] == whole["checksums"] and curves("killed") == curves("whole")
    assert not any(step.stage == "Distilling" for step in steps)
    trained = [step for step in steps if step.stage == "Training on the labels"]
    assert trained[0].done > 10 and {"loss", "accuracy"} <= set(trained[0].counts)
    assert not Path("killed", FOLDER).exists()


def test_two_processes_train_the_model_that_one_does(cli, task, quick, tiny_vit):
    # With no batch norm and no dropout, dividing a batch changes nothing but rounding.
    arguments = [
        *DATA,
        *quick,
        "--student",
        tiny_vit,
        "--epochs",
        4,
        "--finetune-epochs",
        2,
        "--device",
        "cpu",
    ]
    printed = subprocess.check_output(
        [*LAUNCHER, "-m", "cli", *map(str, arguments), "--out", "two", "--json"], timeout=200
    )
    assert json.loads(printed)["scored_images"] == 12
    cli.json(*arguments, "--out", "one")
    for ours, theirs in zip(curves("one"), curves("two"), strict=True):
        torch.testing.assert_close(
            torch.tensor(ours["loss"]), torch.tensor(theirs["loss"]), rtol=0.02, atol=1e-3
        )
    one, two = (
        load_file(f"{folder}/model.safetensors")["head.weight"].flatten() for folder in ("one", "two")
    )
    assert torch.cosine_similarity(one, two, dim=0) > 0.999


SOURCE = "tune --labelled labelled --model {resnet} --method full --epochs 2 --batch-size 6 --out source"
ADAPT = "adapt source --unlabelled photos --batch-size 6"
OTHERS = {
    "tune": "tune --labelled labelled --test test --model {vit} --batch-size 6 --epochs 20",
    "proxymix": f"{ADAPT} --epochs 5",
    "features": f"{ADAPT} --epochs 5 --on features",
    "ssfa": f"{ADAPT} --epochs 5 --method ssfa --labelled labelled",
    "pretrain": "pretrain photos --student {vit} --image-size 32 --batch-size 6 --epochs 5",
}


@pytest.fixture
def command(cli, task, tiny_vit, tiny_resnet):
    cli.json(*SOURCE.format(resnet=tiny_resnet).split())
    return lambda name: OTHERS[name].format(vit=tiny_vit).split()


@pytest.mark.parametrize("name", OTHERS)
def test_every_method_resumes_exactly(cli, command, name):
    cli.json(*command(name), "--out", "whole")
    steps = []

    def stop_once(progress, _):
        if "loss" in progress.counts:
            steps.append(progress.done)
        if steps == [10]:
            steps.append("stopped")
            raise KeyboardInterrupt
        return ""

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transfer_engine.training.loop.CHECKPOINT_SECONDS", 0)
        patch.setattr("cli.progress._status", stop_once)
        assert cli(*command(name), "--out", "stopped").status != 0
        cli.json(*command(name), "--out", "stopped")
    assert steps == [10, "stopped", 20, 30]
    assert Path("whole/model.safetensors").read_bytes() == Path("stopped/model.safetensors").read_bytes()


def test_two_processes_tune_adapt_and_pretrain(command):
    calls = [[*command(name), "--epochs", "2", "--device", "cpu", "--json", "--out", name] for name in OTHERS]
    Path("all.py").write_text(
        "import torch\nfrom cli.main import app\ntorch.distributed.init_process_group('gloo')\n"
        f"for call in {calls}:\n    app(call, standalone_mode=False)\n"
    )
    printed = subprocess.check_output([*LAUNCHER, "all.py"], timeout=200, text=True)
    assert printed.count('"out":') == len(OTHERS)
    assert all(Path(name, "report.html").is_file() for name in OTHERS)
