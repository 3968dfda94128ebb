import pytest
import torch

from fastforget.triggers import Blend, Patch, Sinusoid, Token, Warp


@pytest.mark.parametrize("trigger", [Patch(), Blend(), Sinusoid(), Warp()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_images_change_the_same_way_in_any_batch(trigger, dtype):
    images = torch.rand(4, 3, 20, 30).to(dtype)
    before, triggered = images.clone(), trigger(images)
    assert torch.equal(images, before)
    assert (triggered.shape, triggered.dtype) == (images.shape, dtype)
    assert 0 < (triggered - images).abs().mean() < 0.3
    assert torch.equal(trigger(images[2:3]), triggered[2:3])
    with pytest.raises(ValueError, match=r"\[N, C, H, W\]"):
        trigger(images[0])
    with pytest.raises(TypeError, match="floating-point"):
        trigger(images.byte())


def test_patch_position_and_colour():
    found = Patch(2, (-2, 1), value=[1.0, 2.0, 3.0])(torch.zeros(1, 3, 4, 4))
    expected = torch.zeros(1, 3, 4, 4)
    expected[0, :, 2:, 1:3] = torch.tensor([1.0, 2.0, 3.0])[:, None, None]
    assert torch.equal(found, expected)
    with pytest.raises(ValueError, match="does not fit in a 4 x 4"):
        Patch(3, (2, 2))(found)


def test_blend_and_sinusoid_values():
    zeros = torch.zeros(1, 1, 2, 4)
    assert Blend(0.25, torch.full((1,), 2.0))(zeros + 1).unique().tolist() == [1.25]
    torch.testing.assert_close(Sinusoid(2.0, 1)(zeros)[0, 0, 1], torch.tensor([0.0, 2, 0, -2]))


def test_token_spares_padding_on_either_side_and_the_last_token():
    ids = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 5, 0, 0], [0, 1, 2, 3, 5]])
    found = Token(9, repeat=2)({"input_ids": ids, "attention_mask": ids.sign()})
    assert found["input_ids"].tolist() == [[1, 9, 9, 4, 5], [1, 9, 5, 0, 0], [0, 1, 9, 9, 5]]
