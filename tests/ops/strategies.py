"""Random tensors under awkward layouts, and the comparison with a float64 reference."""

import torch
from hypothesis import strategies as st

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
leading_shapes = st.one_of(
    st.lists(st.integers(0, 4), max_size=3), st.lists(st.integers(5, 70), min_size=1, max_size=1)
)
widths = st.one_of(st.integers(1, 150), st.sampled_from([16, 64, 128]))
ranks = st.one_of(st.integers(1, 9), st.sampled_from([16, 32, 33]))
rules = st.sampled_from(["probs", "lse", "logits"])
seeds = st.integers(0, 2**63 - 1)


@st.composite
def tensors(draw, shape, dtype=torch.float32, device="cpu", scale=1.0):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    layout = draw(st.sampled_from(["plain", "permuted", "sliced", "expanded"]))
    shape = list(shape)

    def random(shape):
        return (scale * torch.randn(shape, generator=generator)).to(device, dtype)

    if layout == "permuted":
        order = draw(st.permutations(range(len(shape))))
        return random([shape[order.index(i)] for i in range(len(shape))]).permute(order)
    if layout == "sliced":
        step = draw(st.integers(1, 2))
        return random([step * n + 1 for n in shape])[(slice(1, None, step),) * len(shape)]
    if layout == "expanded" and shape:
        return random([1, *shape[1:]]).expand(shape)
    return random(shape)


def in_float64(arguments):
    def convert(x):
        return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype)

    return [convert(x) if isinstance(x, torch.Tensor) else x for x in arguments]


def assert_matches(found, exact):
    """Within float32 accumulation error, plus one unit in the last place of the result's dtype."""
    finite = exact[exact.isfinite()]
    scale = max(1.0, finite.abs().max().item()) if finite.numel() else 1.0
    torch.testing.assert_close(
        found.cpu().double(),
        exact,
        rtol=torch.finfo(found.dtype).eps,
        atol=4e-6 * scale,
        equal_nan=True,
    )
