"""Reads a trained model: its own `predict`, and if possible a structure to prove things about."""

from optworkers.counterfactual.models.load import load_model, load_models, side_files
from optworkers.counterfactual.models.model import Model
from optworkers.counterfactual.models.saving import save_model

__all__ = ["Model", "load_model", "load_models", "save_model", "side_files"]
