"""FedAvg in one process or on Flower, and unlearning on top of it."""
