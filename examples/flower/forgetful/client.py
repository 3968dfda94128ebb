"""An ordinary ClientApp. Unlearning adds the call of add_handlers, and that of retained."""

import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

from fastforget import flower
from forgetful.task import client_data, make_model


def own_data(context: Context) -> tuple[torch.Tensor, torch.Tensor]:
    return client_data(int(context.node_config["partition-id"]))


app = ClientApp()
flower.add_handlers(app, model=lambda context: make_model(), data=own_data)


@app.train()
def train(message: Message, context: Context) -> Message:
    model, data = make_model(), flower.retained(message, own_data(context))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for _ in range(3):
        for images, labels in DataLoader(data, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
    reply = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": len(data)}),
    }
    return Message(RecordDict(reply), reply_to=message)
