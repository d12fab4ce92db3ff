"""Names the layer that a node came from, where that node keeps a model from having proofs."""

from optworkers.counterfactual.models.readers.graph import Graph, Operation
from optworkers.counterfactual.models.structure import Unreadable

_CURVED, _SPREAD = "which is not piecewise linear", "which divides by the row's own spread"
GELU, SILU, MISH = (f"{name}, {_CURVED}" for name in ("GELU", "SiLU (Swish)", "Mish"))
LAYER_NORM, CURVE = f"LayerNorm or RMSNorm, {_SPREAD}", "a curve that is not piecewise linear"
LAYERS = {
    **{"Gelu": GELU, "Erf": GELU, "Swish": SILU, "Mish": MISH},
    **{op: f"{op.upper()}, {_CURVED}" for op in ("Elu", "Selu", "Celu")},
    **{op: f"{op}, {_CURVED}" for op in ("HardSwish", "Softsign")},
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], LAYER_NORM),
    **dict.fromkeys(["InstanceNormalization", "GroupNormalization"], f"GroupNorm, {_SPREAD}"),
    **dict.fromkeys(["SVMClassifier", "SVMRegressor"], "a kernel machine"),
    **dict.fromkeys(["Attention", "LSTM", "GRU", "RNN"], "a sequence model"),
    **dict.fromkeys(["QuantizeLinear", "DynamicQuantizeLinear"], "a quantized model"),
    **dict.fromkeys(["Log", "Sqrt", "Reciprocal", "Sin", "Cos"], CURVE),
    "ArgMax": "a choice among bins or classes",
}
# Exporters spell these layers out in at most this many nodes.
LONGEST_LAYER = 6


def unsupported(operation: Operation, graph: Graph, fault: str = "") -> Unreadable:
    if layer := LAYERS.get(operation.operator) or _spelled_out(operation, graph):
        return Unreadable(f"{operation} belongs to {layer}")
    return Unreadable(f"{operation} {fault or 'is no part of a ReLU network or a tree'}")


def _spelled_out(operation: Operation, graph: Graph) -> str | None:
    """The layer that a product or a power belongs to, told by its neighbours."""
    if operation.operator not in ("Mul", "Pow"):
        return None
    before = {op.operator for op in graph.operations if set(op.outputs) & set(operation.inputs)}
    after, values = [], set(operation.outputs)
    for _ in range(LONGEST_LAYER):
        readers = [op for op in graph.operations if values.intersection(op.inputs)]
        after.append({op.operator for op in readers})
        values = {
            name for op in readers if op.operator not in ("Gemm", "MatMul") for name in op.outputs
        }
    if "ReduceMean" in after[0]:
        return LAYER_NORM
    if "Sigmoid" in before:
        return SILU
    if "Tanh" in before:
        return MISH
    if any("Tanh" in operators for operators in after):
        return GELU
    return CURVE if operation.operator == "Pow" else None
