"""Short chains of element-wise operations. Their results are of the type that a product reads."""

from torch import Tensor
from torch.nn import functional as F

from .backend import fused, product_dtype


@fused()
def embed_relu(tokens: Tensor, table: Tensor) -> Tensor:
    """The ReLU of the table's rows at `tokens`."""
    return F.embedding(tokens, table).relu().to(product_dtype(table))


@fused()
def gated_tanh(gate: Tensor, values: Tensor) -> Tensor:
    """sigmoid(gate) * tanh(values), of one shape."""
    return gate.sigmoid() * values.tanh()


@fused(lambda x, *_: x.shape[-1] <= 8192)
def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The sum of two tensors of one shape, and its layer norm."""
    x = x + residual
    return x, F.layer_norm(x, x.shape[-1:], weight, bias, eps).to(product_dtype(x))
