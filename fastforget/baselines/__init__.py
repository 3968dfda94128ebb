"""Rival methods, one file each, behind the same `method=` argument as the defaults."""

from fastforget.baselines.fedcdp import FedCDP
from fastforget.baselines.fedosd import FedOSD
from fastforget.baselines.fedrecovery import FedRecovery
from fastforget.baselines.ferrari import Ferrari
from fastforget.baselines.finetune import FineTune
from fastforget.baselines.goldfish import Goldfish
from fastforget.baselines.neggrad import NegGradPlus
from fastforget.baselines.pgd import PGD
from fastforget.baselines.retrain import Retrain
from fastforget.baselines.salun import SalUn
from fastforget.baselines.ssd import SSD

RIVALS: dict[str, type] = {
    "retrain": Retrain,
    "finetune": FineTune,
    "fedcdp": FedCDP,
    "fedrecovery": FedRecovery,
    "ferrari": Ferrari,
    "goldfish": Goldfish,
    "pgd": PGD,
    "salun": SalUn,
    "ssd": SSD,
    "neggrad+": NegGradPlus,
    "fedosd": FedOSD,
}
