import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import fastforget as ff
from fastforget.ops import confusion
from tests.ops import strategies as some
from tests.ops.strategies import assert_matches


def as_printed(logits, labels):
    """Eq. 2, with the confusion set built."""
    classes = logits.shape[1]
    right = F.cross_entropy(logits, labels)
    others = torch.cat([(labels + shift) % classes for shift in range(1, classes)])
    wrong = F.cross_entropy(logits.repeat(classes - 1, 1), others)
    return -right.sigmoid().log() - wrong.sigmoid().log() + (right - wrong).abs()


@given(data=st.data())
def test_loss_and_gradient_match_the_paper(backend, data):
    rows = data.draw(st.one_of(st.integers(1, 20), st.just(300)))
    classes = data.draw(
        st.one_of(st.integers(2, 70), st.sampled_from([48, 128, 129, 2100 if rows < 3 else 2]))
    )
    scale = data.draw(st.sampled_from([1.0, 40.0]))
    logits = data.draw(some.tensors([rows, classes], data.draw(some.dtypes), backend.device, scale))
    labels = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(rows))
    exact = logits.cpu().double().requires_grad_()
    # Where the two errors are equal the loss has a kink, and either side's slope is right.
    assume((exact.mean() - exact.gather(1, labels[:, None]).mean()).abs() > 1e-9)
    loss = as_printed(exact, labels)
    arguments = (logits, labels.to(backend.device))
    saved = backend.run(confusion.confusion_forward, *arguments)
    assert_matches(saved, confusion.forward_reference(exact, labels).detach())
    assert saved[0].item() == pytest.approx(loss.item(), rel=1e-5, abs=1e-5 * scale)
    extra = (saved.to(backend.device), torch.tensor(0.3, device=backend.device))
    found = backend.run(confusion.confusion_backward, *arguments, *extra)
    assert_matches(found, torch.autograd.grad(0.3 * loss, exact)[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_public_call_backpropagates(device, compiled):
    logits, labels = (
        torch.randn(9, 5, device=device, requires_grad=True),
        torch.arange(9, device=device) % 5,
    )
    call = (
        torch.compile(ff.confusion_loss, fullgraph=True, backend="aot_eager")
        if compiled
        else ff.confusion_loss
    )
    loss = call(logits, labels.int())
    loss *= 2
    expected = torch.autograd.grad(2 * as_printed(logits, labels), logits)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), expected)


def test_second_derivatives(device):
    logits, labels = torch.randn(4, 3, device=device), torch.tensor([0, 1, 2, 0], device=device)
    found, expected = (
        torch.autograd.functional.hessian(lambda z, f=f: f(z, labels), logits)
        for f in (ff.confusion_loss, as_printed)
    )
    torch.testing.assert_close(found, expected)


def test_opcheck(device):
    arguments = (
        torch.randn(6, 4, device=device, requires_grad=True),
        torch.arange(6, device=device) % 4,
    )
    torch.library.opcheck(confusion.confusion_forward.overload, arguments)
    extra = (confusion.confusion_forward(*arguments).detach(), torch.ones((), device=device))
    torch.library.opcheck(confusion.confusion_backward.overload, (*arguments, *extra))


@pytest.mark.parametrize(
    ("logits", "labels", "error", "message"),
    [
        (torch.ones(2, 3), torch.tensor([0, 3]), ValueError, "holds 3, but the classes are 0 to 2"),
        (torch.ones(2, 3), torch.tensor([-100, 0]), ValueError, "holds -100"),
        (torch.ones(2, 3), torch.ones(2), TypeError, "integers"),
        (torch.ones(2, 1), torch.tensor([0, 0]), ValueError, "two classes"),
        (torch.ones(0, 3), torch.ones(0).long(), ValueError, "a row"),
        (torch.ones(2, 3), torch.tensor([0]), ValueError, r"got \[2, 3\] and \[1\]"),
    ],
)
def test_bad_input_is_named(logits, labels, error, message):
    with pytest.raises(error, match=message):
        ff.confusion_loss(logits, labels)
