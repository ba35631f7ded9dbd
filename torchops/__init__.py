"""PyTorch operators that work on strides directly. The functions have torch's signatures."""

from torchops._explain import Explanation, Step, explain
from torchops._products import addmm, bmm, linear, matmul, mm
from torchops._routes import routes

__all__ = ["Explanation", "Step", "addmm", "bmm", "explain", "linear", "matmul", "mm", "routes"]
