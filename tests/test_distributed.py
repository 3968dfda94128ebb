import datetime
import sys

import pytest
import torch
import torch.distributed as dist

import fastforget as ff

pytestmark = pytest.mark.distributed


def work(rank, folder, backdoor, fashion, tabular):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    found = {
        cut: jobs(
            backdoor, fashion, tabular, [slice(cut), slice(cut, None)][rank], dist.group.WORLD
        )
        for cut in (130, 0)
    }
    with pytest.raises(ValueError, match="NaN"):  # on both ranks, though only one has the bad data
        ff.remove_trigger(
            backdoor[0], fashion[1].inputs / rank, backdoor[1], group=dist.group.WORLD
        )
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


def jobs(backdoor, fashion, tabular, shard, group):
    (model, trigger), (calibration, test) = (
        backdoor,
        (part.take(slice(500)) for part in fashion[1:]),
    )
    result = ff.remove_trigger(model, calibration.take(shard), trigger, group=group)
    reports = [
        result.report,
        ff.audit(
            result,
            test.take(shard),
            trigger=trigger,
            forget=calibration.take(shard),
            variants=False,
            group=group,
        ),
        ff.audit(tabular[0], tabular[2].take(shard), columns=0, group=group),
    ]
    figures = [
        {metric: row["unlearned"].value for metric, row in r.figures.items()} for r in reports
    ]
    return result.model(trigger(test.inputs[:50])).detach(), figures


def test_two_ranks_agree_with_one_process_on_uneven_and_empty_shards(
    backdoor, fashion, tabular, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(
        work, (tmp_path, tuple(backdoor), tuple(fashion), tabular), nprocs=2
    )
    logits, figures = jobs(backdoor, fashion, tabular, slice(None), None)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for cut in first:
        assert torch.equal(first[cut][0], second[cut][0]) and first[cut][1] == second[cut][1]
        torch.testing.assert_close(first[cut][0], logits, atol=2e-2, rtol=0)
        for found, expected in zip(first[cut][1], figures, strict=True):
            assert found == pytest.approx(expected, abs=0.3)
