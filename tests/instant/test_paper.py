import pytest
import torch
from torch import nn

import fastforget as ff
from fastforget.core.moments import Moments, accumulate, zero_sums
from fastforget.core.sites import Site
from fastforget.instant import perturbations
from fastforget.instant.edit import Edit
from fastforget.instant.projection import fit_projector
from fastforget.instant.repairs import Repair, can_fold, repaired
from tests.measures import accuracy, scores


@pytest.mark.parametrize("kind", ["pca", "fisher"])
@pytest.mark.parametrize(("alpha", "iterations"), [(1.0, 1), (0.7, 3)])
def test_projector_from_moments_is_the_papers_from_features(kind, alpha, iterations):
    clean = torch.randn(300, 12, dtype=torch.float64)
    triggered = clean + torch.randn(300, 12) * torch.arange(12) / 4 + 1
    sums = zero_sums(width=24, device="cpu")
    accumulate(sums, torch.cat([clean, triggered], 1))
    A, B = fit_projector(Moments(sums), 2, kind, 0.01, alpha, iterations)

    P = identity = torch.eye(12, dtype=torch.float64)
    for _ in range(iterations):
        Hc, Ht = clean @ P, triggered @ P
        U = torch.linalg.svd(Ht - Hc).Vh[:2].T
        if kind == "fisher":
            S = Hc.T.cov() + Ht.T.cov()
            w = torch.linalg.solve(S + 0.01 * S.trace() / 12 * identity, (Ht - Hc).mean(0))
            U = torch.linalg.qr(torch.stack([w, U[:, 0]], 1)).Q
        P = P @ (identity - alpha * U @ U.T)
    torch.testing.assert_close(identity + A @ B.T, P)


def test_the_report_catches_projection_wrecking_a_class(backdoor, fashion):
    model, trigger = backdoor
    result = ff.remove_trigger(model, fashion.calibration, trigger, method=ff.InstantForget(rank=2))
    before, after = (scores(m, fashion.test, trigger) for m in (model, result.model))
    assert after.attack < before.attack / 2 and after.target_class < before.target_class - 20
    worst = fashion.test.take(fashion.test.labels == int(result.report.facts["worst-hit class"]))
    assert accuracy(result.model, worst) < accuracy(model, worst) - 20
    assert f"class {worst.labels[0]} fell" in result.report.verdict


@pytest.mark.parametrize("perturbation", ["mask_noise", "patch_mean", "patch_swap"])
def test_input_smoothing_alone_reaches_the_trigger_and_spares_clean_inputs(
    backdoor, fashion, perturbation
):
    model, trigger = backdoor
    method = ff.InstantForget(
        stages="smoothing", basis="fisher", perturbation=perturbation, samples=4, sigma=3
    )
    result = ff.remove_trigger(model, fashion.calibration, trigger, method=method)
    test = fashion.test.take(slice(300))
    gates = [ff.detect(result.model, x).flagged for x in (test.inputs, trigger(test.inputs))]
    assert gates[0].float().mean() < 0.05 and gates[1].float().mean() > 0.9
    calm = test.inputs[~gates[0]]
    torch.testing.assert_close(result.model(calm), model(calm).log_softmax(1))
    on_target = [m(trigger(test.inputs)).softmax(1)[:, 0].mean() for m in (model, result.model)]
    if perturbation == "mask_noise":  # noise leaves a bright patch bright, but must reach it
        assert not torch.equal(*(result.model(trigger(test.inputs)) for _ in range(2)))
    else:
        assert on_target[1] < on_target[0] - 0.05


@pytest.mark.parametrize("aggregate", ["probs", "lse", "logits"])
def test_feature_noise_is_the_same_fused_in_the_head_and_at_any_layer(backdoor, fashion, aggregate):
    method = ff.InstantForget(rank=2, alpha=0.6, sigma=1.5, samples=150, aggregate=aggregate)
    fused, generic = (
        ff.remove_trigger(
            backdoor.model,
            fashion.calibration.inputs[:200],
            backdoor.trigger,
            method=method,
            layer=name,
        ).model
        for name in ("head", "flatten")
    )
    assert type(fused.head.edit).__name__ == "HeadSmoothing"
    x = torch.cat([fashion.test.inputs[:2], backdoor.trigger(fashion.test.inputs[:2])])
    with torch.no_grad():
        means = [model(x.repeat(6, 1, 1, 1)).view(6, 4, -1).mean(0) for model in (fused, generic)]
        torch.testing.assert_close(*means, atol=0.25, rtol=0)
        assert not torch.equal(fused(x)[2:], fused(x)[2:])


def test_perturbations_follow_their_definitions():
    x, mask = torch.rand(50, 2, 6, 6), ff.triggers.Patch(2, (1, 1)).mask(torch.rand(1, 1, 6, 6))
    noisy = perturbations.mask_noise(x, mask, 2.0) - x
    assert noisy[..., ~mask].eq(0).all() and noisy[..., mask].std().item() == pytest.approx(
        2, rel=0.1
    )
    filled = perturbations.patch_mean(x, mask, 0)
    torch.testing.assert_close(filled[..., 1, 2], x[..., ~mask].mean(-1))
    swapped = perturbations.patch_swap(x, mask, 0)
    assert torch.equal(swapped.flatten(2).sort().values, x.flatten(2).sort().values)
    assert (swapped != x).sum((2, 3)).eq(8).all() and (swapped != x)[..., mask].all()


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(6, 6), (5, 6)), (nn.Conv2d(6, 6, 3), (5, 6, 7, 7))]
)
def test_folded_weights_equal_the_attached_edit(layer, shape, side):
    model, x, site = (
        nn.Sequential(layer),
        torch.randn(shape),
        Site("0", side, 1 if len(shape) > 2 else -1),
    )
    edit = Edit(
        torch.randn(6, 2), torch.randn(6, 2), torch.randn(6), torch.randn(6), axis=site.axis
    )
    assert can_fold(model, site, edit)
    folded, attached = (repaired(model, [Repair(site, edit, fold)]) for fold in (True, False))
    torch.testing.assert_close(folded(x), attached(x), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(folded(x), model(x))


def test_an_explicit_method_reports_doubts_and_does_not_raise(clean_model, fashion):
    result = ff.remove_trigger(
        clean_model, fashion.calibration, ff.triggers.Patch(), method="instantforget"
    )
    assert "no backdoor found" in result.report.verdict


@pytest.mark.parametrize("settings", [{"rank": 0}, {"alpha": 2}, {"basis": "lda"}, {"tau": -1}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ff.InstantForget(**settings)
