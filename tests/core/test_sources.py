import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fastforget.core.batches import Batch, concatenate
from fastforget.core.moments import Moments, accumulate, gram, zero_sums
from fastforget.core.sources import examples, stream

X, Y = torch.arange(60.0).view(20, 3), torch.arange(20) % 4


class Rows(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return X[index], int(Y[index])


class Flow(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


FORMS = {
    "pair": lambda: (X, Y),
    "arrays": lambda: (X.numpy(), Y.numpy()),
    "list of labels": lambda: (X, Y.tolist()),
    "one-hot": lambda: (X, torch.eye(4)[Y]),
    "column of floats": lambda: (X, Y[:, None].float()),
    "tensor dataset": lambda: TensorDataset(X, Y),
    "subset": lambda: Subset(TensorDataset(X, Y), range(20)),
    "dataset": Rows,
    "iterable dataset": Flow,
    "loader": lambda: DataLoader(Rows(), batch_size=7),
    "examples": lambda: list(Rows()[i] for i in range(20)),
    "batches": lambda: [(X[:9], Y[:9]), (X[9:], Y[9:])],
    "generator": lambda: ((x, y) for x, y in zip(X.split(6), Y.split(6), strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(form):
    streamed = concatenate(list(stream(FORMS[form]())))
    indexed = next(examples(FORMS[form]())[torch.tensor([5, 2])].batches())
    assert torch.equal(streamed.inputs, X) and torch.equal(streamed.labels, Y)
    assert torch.equal(indexed.inputs, X[[5, 2]]) and torch.equal(indexed.labels, Y[[5, 2]])


def test_two_batches_of_inputs_are_not_taken_for_inputs_and_labels():
    whole = concatenate(list(stream(X.split(10))))
    assert torch.equal(whole.inputs, X) and whole.labels is None


def test_token_batches_of_different_lengths_and_a_shuffling_subset_sampler():
    assert [b.labels for b in stream([torch.ones(8, 5).long(), torch.ones(8, 7).long()])] == [
        None,
        None,
    ]
    loader = DataLoader(
        Rows(), batch_size=4, sampler=torch.utils.data.SubsetRandomSampler(range(3, 20))
    )
    assert torch.equal(next(examples(loader).batches()).inputs, X[3:])


def test_mappings_lose_text_and_are_padded_to_one_length():
    def batch(length):
        ones = torch.ones(2, length).long()
        return {"input_ids": ones, "attention_mask": ones, "text": ["a", "b"], "label": Y[:2]}

    whole = next(examples(iter([batch(2), batch(3)])).batches())
    assert whole.inputs.keys() == {"input_ids", "attention_mask"}
    assert whole.padding_mask.sum(1).tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ("images/", TypeError, "must be a tensor, a Dataset"),
        (None, TypeError, "got NoneType"),
        ((X, Y[:5]), ValueError, "20 examples but labels of shape"),
        ((X, Y + 0.5), ValueError, "whole class numbers"),
        ([X, X / 0], ValueError, "batch 1 of data .* NaN or infinite value in row 0"),
    ],
)
def test_bad_data_is_named(data, error, message):
    with pytest.raises(error, match=message):
        list(stream(data))


def test_moments_add_and_survive_a_large_mean():
    rows = (torch.randn(500, 4) + 1000).bfloat16().float() + torch.randn(500, 4)
    parts = zero_sums(2, width=4, device="cpu")
    for sums, part in zip(parts, rows.split(300), strict=True):
        accumulate(sums, part)
    moments = Moments(parts[0]) + Moments(parts[1])
    torch.testing.assert_close(
        moments.spread(), rows.double().T.cov(correction=0), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("shape", [(9, 1), (9, 8), (3, 9, 7)])
def test_gram_is_the_plain_product(shape):
    rows = torch.randn(shape)
    torch.testing.assert_close(gram(rows), rows.mT @ rows)


def test_long_examples_that_differ_anywhere_have_different_digests():
    images = torch.rand(1, 3, 128, 129).repeat(6, 1, 1, 1)
    images[1, 0, 0, 0], images[2, -1, -1, -1], images[3] = 2, 2, images[3].roll(1, 0)
    images[4] = images[4].flatten().roll(4096).view(3, 128, 129)
    assert Batch(torch.cat([x := torch.rand(1, 2, 4096), -x])).digests().unique().numel() == 2
    digests = Batch(images.to(memory_format=torch.channels_last)).digests()
    assert len(digests.unique()) == 5 and digests[0] == digests[5] == Batch(images[:1]).digests()


def test_tokens_and_their_mask_are_not_taken_for_two_batches():
    tokens = torch.randint(100, (8, 5))
    with pytest.raises(ValueError, match="attention_mask"):
        list(stream((tokens, torch.ones_like(tokens))))
    assert [len(batch) for batch in stream(tokens.split(4))] == [4, 4]
