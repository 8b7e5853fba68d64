"""The properties of single steps of ProxyMix, SSFA and the hybrid objective."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from embedstore import InputError, Space
from transfer_engine.adaptation.proxymix import ProxyMix, frequency_weighted, proxy_set
from transfer_engine.adaptation.ssfa import FixMatch, Ssfa, entropy, partner_loss, pseudo_label_loss
from transfer_engine.examples import augmentations
from transfer_engine.networks.heads import PooledHead
from transfer_engine.networks.students import StartingPoint
from transfer_engine.pretraining.hybrid import Hybrid, masked_loss
from transfer_engine.training.loop import Learner
from transfer_engine.training.stages import SgdSchedule
from transfer_engine.training.team import Team

TEAM = Team(torch.device("cpu"))
TASKS = ["rotation", "contrastive", "entropy"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def student(store, tiny_resnet):
    def student(folder=tiny_resnet):
        network = StartingPoint.named(folder, True, store).student("classification", 3, (32, 32))
        torch.nn.init.normal_(network.head.weight)
        return network

    return student


def images(count):
    """Smooth, so that a turn or a crop tells."""
    return F.interpolate(255 * torch.rand(count, 3, 4, 4), 32, mode="bilinear").movedim(1, -1).byte()


def seeded(work):
    torch.manual_seed(1)
    return work()


def test_the_proxy_set_has_distinct_images_whatever_the_scales():
    features, prototypes = torch.randn(40, 8), torch.randn(4, 8).abs()
    chosen = proxy_set(features, prototypes, 10)
    assert chosen.shape == (4, 10) and len(set(chosen.flat)) == 40
    assert np.array_equal(
        chosen, proxy_set(features * (1 + 9 * torch.rand(40, 1)), prototypes * (1 + 9 * torch.rand(4, 1)), 10)
    )
    with pytest.raises(InputError, match="only 40"):
        proxy_set(features, prototypes, 11)


def test_frequency_weighting_lets_the_rarer_class_win():
    weighted = frequency_weighted(torch.tensor([[0.6, 0.4], [0.9, 0.1]]))
    torch.testing.assert_close(weighted, torch.tensor([[3 / 7, 4 / 7], [27 / 28, 1 / 28]]))
    torch.testing.assert_close(frequency_weighted(same := torch.tensor([[0.7, 0.3]] * 3)), same)


def shifted_blobs():
    """A head that was fitted to some blobs, and the blobs once they have all moved one way."""
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    centres = 3 + 1.5 * rng.normal(size=(3, 16))
    source, target = (np.float32(centres[labels] + rng.normal(size=(300, 16))) for _ in range(2))
    head = PooledHead([Space("blobs", (16,))], 3)
    head.fit([source], labels)
    head.add_bottleneck()
    target = torch.from_numpy(target + np.float32(0.45 * (centres[0] - centres[1])))
    return ProxyMix(head, head.embedded(target).detach(), TEAM), target, labels


def test_no_image_is_its_own_neighbour_and_targets_sum_to_one():
    objective, target, _ = shifted_blobs()
    rows, features = torch.arange(300), objective.model.embedded(target)
    torch.testing.assert_close(objective.aggregate(features, rows).sum(1), torch.ones(300))
    objective.guesses = torch.eye(300)
    assert not objective.aggregate(features, rows).diagonal().any()


def test_at_the_start_only_the_proxies_count():
    objective, target, _ = shifted_blobs()
    batch = torch.arange(6), torch.arange(6) % 3, target[10:16], target[:6], target[:6]
    proxy_loss = F.cross_entropy(objective.model.logits(target[10:16]), batch[1], label_smoothing=0.1)
    torch.testing.assert_close(objective(*batch), proxy_loss)
    objective.progress = 0.5
    assert objective(*batch) > proxy_loss


def test_proxymix_recovers_shifted_blobs_with_the_same_classifier():
    objective, target, labels = shifted_blobs()
    head, rng = objective.model, np.random.default_rng(0)
    classifier, before = (
        head.classifier.weight.clone(),
        np.mean(head.logits(target).argmax(1).numpy() == labels),
    )
    proxies = proxy_set(head.embedded(target).detach(), classifier, 5).flatten()
    learner = Learner(objective, SgdSchedule(1, 32, 1e-3), TEAM)
    for step in range(150):
        rows = rng.choice(300, 15, replace=False)
        learner.step(
            [rows, np.arange(15) // 5, *(target.numpy()[r] for r in (proxies, rows, rows))], 1e-3, step / 150
        )
    assert np.mean(head.logits(target).argmax(1).numpy() == labels) > before + 0.05
    assert torch.equal(head.classifier.weight, classifier)


@pytest.mark.parametrize("task", TASKS)
def test_guessing_leaves_the_model_as_it_was_and_a_small_step_helps(student, task):
    objective, views = Ssfa(student(), 100, task).train(), (images(16).float(), images(16).float())
    objective.rate, before = 1e-3, copy.deepcopy(objective.state_dict())
    objective.guesses(*views, None)
    assert all(torch.equal(tensor, before[name]) for name, tensor in objective.state_dict().items())
    assert all(parameter.grad is None for parameter in objective.parameters())

    encoder = seeded(lambda: objective.adapted_encoder(*views))
    assert seeded(lambda: objective.adaptation_loss(encoder, *views)) < seeded(
        lambda: objective.adaptation_loss({}, *views)
    )
    assert not any(name.startswith(("body.layer4", "head")) for name in encoder)
    assert all(tensor.ndim == 1 for tensor in encoder.values()) == (task == "entropy")


def test_the_auxiliary_task_trains_the_shared_encoder_alone(student):
    objective = Ssfa(student(), 100, "rotation").train()
    objective.auxiliary_loss(images(4).float()).backward()
    body = objective.network.body
    assert body.conv1[0].weight.grad.any() and body.layer4[0].conv1.weight.grad is None


@pytest.mark.parametrize("task", TASKS)
def test_without_its_step_and_its_loss_ssfa_is_fixmatch(student, tiny_vit, task):
    network, batch = student(tiny_vit), (images(8), images(4), torch.arange(4) % 3)
    ssfa = Ssfa(network, 100, task, threshold=0.5, inner_step=0, auxiliary_weight=0)
    ssfa.rate = 0.03
    fixmatch, unsure = FixMatch(network, 100, threshold=0.5), FixMatch(network, 100, threshold=2)
    torch.testing.assert_close(seeded(lambda: ssfa(*batch)), seeded(lambda: fixmatch(*batch)))
    assert seeded(lambda: fixmatch(*batch)) > seeded(lambda: unsure(*batch))


def test_unsure_guesses_count_as_zero():
    guesses, logits = torch.tensor([[9.0, 0], [0, 0], [0, 0], [0, 0]]), torch.zeros(4, 2)
    assert pseudo_label_loss(guesses[1:], logits[1:], 0.95) == 0
    assert pseudo_label_loss(guesses, logits, 0.95).item() == pytest.approx(math.log(2) / 4)


def test_the_auxiliary_losses_by_hand(student):
    auxiliary = Ssfa(student(), 100, "rotation").auxiliary
    for parameter in auxiliary.output.parameters():
        torch.nn.init.zeros_(parameter)
    assert auxiliary(images(8).float()).item() == pytest.approx(math.log(4))
    assert entropy(torch.zeros(2, 5)).item() == pytest.approx(math.log(5))
    assert partner_loss(3 * torch.eye(2).repeat(2, 1)).item() == pytest.approx(math.log(1 + 2 / math.e**2))


def test_four_quarter_turns_are_none():
    turned = original = images(4)
    for _ in range(4):
        turned = augmentations.turned(before := turned, torch.ones(4, dtype=torch.long))
        assert not torch.equal(turned, before)
    assert torch.equal(turned, original)


def test_augmentations_keep_the_range_and_leave_their_input():
    batch = images(200).float()
    kept = batch.clone()
    for augment in (augmentations.weak, augmentations.strong, augmentations.recoloured):
        views = augment(batch)
        assert views.shape == batch.shape and views.min() >= 0 and views.max() <= 255
        assert torch.equal(batch, kept) and not torch.equal(views, batch)
    grey = (augmentations.strong(batch) == augmentations.GREY).all(-1).sum((1, 2))
    assert grey.min() >= 8 * 8 and grey.median() <= 16 * 16


def test_the_hybrid_loss_lies_between_its_pure_ends(student):
    hybrid, batch = Hybrid(student(), 0.2).train(), images(8)
    masked, contrastive = seeded(lambda: (hybrid.masked(batch), hybrid.contrastive(batch)))
    torch.testing.assert_close(seeded(lambda: hybrid(batch)), 0.8 * masked + 0.2 * contrastive)
    for share, part in ((0, "masked"), (1, "contrastive")):
        pure = Hybrid(student(), share).train()
        assert seeded(lambda: pure(batch)) == seeded(lambda: getattr(pure, part)(batch))  # noqa: B023


def test_only_hidden_pixels_count_and_none_of_them_is_seen(student, tiny_vit):
    masked, pixels = Hybrid(student(tiny_vit), 0).masked, images(2).float()
    hidden = masked.hidden(2)
    assert hidden.float().mean().item() == pytest.approx(0.6, abs=0.03)
    assert masked_loss(torch.where(hidden, pixels + 2, 999), pixels, hidden) == 2
    assert torch.equal(masked.predict(pixels, hidden), masked.predict(pixels.masked_fill(hidden, 7), hidden))
