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
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    printed = subprocess.check_output(
        [*launcher, "-m", "cli", *map(str, arguments), "--out", "two", "--json"], timeout=200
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
