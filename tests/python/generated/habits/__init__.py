"""The habits of ordinary scripts. To add one, write a function with `@habit` in the file for its kind."""

from generated.habits import aliases, logits, modules, optimizers, training
from generated.habits.registry import HABITS

__all__ = ["HABITS", "aliases", "logits", "modules", "optimizers", "training"]
