"""Trains, forgets client 0 and audits. Run again, it finds its checkpoint and changes nothing."""

from pathlib import Path

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fastforget as ff
from fastforget.flower import Unlearning
from forgetful.task import CLIENTS, TRIGGER, make_model, test_data

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    out, rounds = (
        Path(str(context.run_config["out"])).expanduser(),
        int(context.run_config["rounds"]),
    )
    strategy = Unlearning(
        grid, make_model(), CLIENTS, FedAvg(fraction_evaluate=0.0), checkpoint=out, timeout=120
    )
    if strategy.federation.rounds < rounds:
        strategy.start(grid, num_rounds=rounds - strategy.federation.rounds)
        torch.save(strategy.model.state_dict(), out / "original.pt")

    result = strategy.forget(clients=[0])
    torch.save(result.model.state_dict(), out / "unlearned.pt")

    original = make_model()
    original.load_state_dict(torch.load(out / "original.pt"))
    report = ff.audit(result, test_data(), trigger=TRIGGER, original=original)
    report.to_html(out / "report.html")
    print(report)
