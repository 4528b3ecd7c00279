"""HellaSwag: which of four endings does a model find likeliest?"""

from samestep.evaluation.hellaswag.items import read_items
from samestep.evaluation.hellaswag.scoring import HellaSwag, HellaSwagScores

__all__ = ["HellaSwag", "HellaSwagScores", "read_items"]
