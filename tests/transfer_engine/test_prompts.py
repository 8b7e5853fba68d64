"""The properties of prompts and of their alternatives."""

import numpy as np
import pytest
import timm
import torch

from embedstore import Space
from embedstore.backbones.networks import load_network
from embedstore.backbones.tuned.record import TunedModel, Tuning
from embedstore.backbones.tuned.tuners import make_tunable
from embedstore.backbones.vits import Vit
from transfer_engine.adaptation.ssfa import Ssfa
from transfer_engine.networks.blueprint import TunedBlueprint
from transfer_engine.networks.tuned import TunedNetwork, new_head
from transfer_engine.training.loop import Learner
from transfer_engine.training.objectives import MatchLabels
from transfer_engine.training.stages import Schedule
from transfer_engine.training.team import Team

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["tiny_vit", "tiny_clip"])
def space(request, store):
    return store.spaces_of([request.getfixturevalue(request.param)])[0]


def tuned(space, method, **fields):
    torch.manual_seed(0)
    return make_tunable(load_network(space), TunedModel(space, Tuning(method, **fields))).eval()


def trained(network):
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def after_steps(space, tuning, steps):
    """The whole body's state before and after, and the names of what is trained."""
    plan = TunedBlueprint(TunedModel(space, tuning), "classification", 2)
    network = TunedNetwork(plan, new_head(plan))
    before = {name: tensor.clone() for name, tensor in network.body.state_dict().items()}
    learner = Learner(MatchLabels(network), Schedule(1, 4, 0.01, weight_decay=0), Team(torch.device("cpu")))
    for _ in range(steps):
        learner.step(
            [np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8), np.arange(4) % 2],
            0.01,
        )
    moved = {
        name for name, tensor in network.body.state_dict().items() if not torch.equal(tensor, before[name])
    }
    return moved, set(trained(network.body))


@pytest.mark.parametrize("method, fields", [("prompts", {"prompts": 0}), ("adapter", {"reduction": 8})])
def test_no_prompts_and_an_untrained_adapter_are_the_frozen_model(space, method, fields):
    torch.testing.assert_close(tuned(space, method, **fields)(IMAGES), load_network(space)(IMAGES))


def test_deep_prompts_replace_those_of_the_block_before(space):
    network = tuned(space, "prompts", prompts=5)
    lengths = []
    for block in Vit.inside(network).layers[1::2]:
        block.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    deep = network(IMAGES)
    assert lengths == [1 + 5 + 16] * 2
    assert not torch.allclose(deep, tuned(space, "prompts", prompts=5, depth=1)(IMAGES), atol=1e-4)


def test_deep_is_shallow_in_one_block(store, tiny_vit):
    [space] = store.spaces_of([f"{tiny_vit}@layer=1,pool=cls"])
    assert torch.equal(
        tuned(space, "prompts", prompts=5)(IMAGES), tuned(space, "prompts", prompts=5, depth=1)(IMAGES)
    )


def test_the_order_of_prompts_does_not_matter(space):
    network = tuned(space, "prompts", prompts=5)
    before = network(IMAGES)
    for prompts in trained(network).values():
        prompts.data = prompts.data.flip(0)
    torch.testing.assert_close(network(IMAGES), before, atol=1e-5, rtol=1e-4)


def test_the_published_count_and_range():
    with torch.device("meta"):
        base = timm.create_model("vit_base_patch16_224", num_classes=0).requires_grad_(False)
    space = Space("b16", (768,))
    model = TunedModel(space, Tuning("prompts", prompts=100))
    prompts = list(trained(make_tunable(base, model)).values())
    head = new_head(TunedBlueprint(model, "classification", 6))
    assert sum(parameter.numel() for parameter in [*prompts, *head.parameters()]) == 926_214
    assert prompts[0].abs().max().item() == pytest.approx(0.0625, abs=1e-4)


@pytest.mark.parametrize(
    "tuning",
    [
        Tuning("prompts", prompts=2),
        Tuning("prompts", prompts=2, placement="pixels"),
        Tuning("adapter", reduction=8),
        Tuning("partial", blocks=1),
    ],
    ids=lambda tuning: tuning.method,
)
def test_two_steps_move_all_that_is_trained_and_nothing_else(space, tuning):
    moved, names = after_steps(space, tuning, 2)
    assert moved == names != set()


def test_frozen_batch_statistics_stay(store, tiny_resnet):
    [space] = store.spaces_of([tiny_resnet])
    moved, names = after_steps(space, Tuning("partial", blocks=1), 2)
    assert moved == names and all(name.startswith("layer4.") for name in names)
    assert "bn1.running_mean" in after_steps(space, Tuning("full"), 1)[0]


def test_clip_s_projection_follows_its_last_block(store, tiny_clip):
    names = trained(tuned(store.spaces_of([tiny_clip])[0], "partial", blocks=1))
    assert {name.partition(".")[0] for name in names} == {"transformer", "ln_post", "proj"}


def test_ssfa_adapts_the_early_blocks_of_a_side_network(store, tiny_vit):
    model = TunedModel(store.spaces_of([tiny_vit])[0], Tuning("side", side="test_resnet"))
    plan = TunedBlueprint(model, "classification", 2)
    views = 255 * torch.rand(2, 4, 32, 32, 3)
    adapted = Ssfa(TunedNetwork(plan, new_head(plan)), 10, "rotation").adapted_encoder(*views)
    assert {name.split(".")[2] for name in adapted} == {"conv1", "bn1", "layer1", "layer2", "layer3"}
