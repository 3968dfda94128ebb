from fastforget.experiments import models


def cnn():
    return models.small_resnet(1, width=8)


def table():
    return models.mlp(6)
