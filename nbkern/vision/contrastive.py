"""The InfoNCE loss of a matrix of similarities."""

from typing import Any

from nbkern.dispatch.call import Call
from nbkern.memory.array import Array
from nbkern.memory.layout import layout
from nbkern.reduce.cross_entropy import against_labels
from nbkern.reduce.engine.ports import INDEX


def contrastive_loss(
    similarity: Any, *, reduction: str = "none", return_grad: bool = False, grad_scale: Any = 1.0, out: Any = None
) -> Any:
    """InfoNCE: row `i`'s `cross_entropy` against column `i`. Columns beyond the rows' number are further negatives.

    With `return_grad` it gives `(loss, grad_scale * gradient)`.

    >>> nk.contrastive_loss([[2.0, 0.0], [0.0, 0.0]]).round(3).tolist()
    [0.127, 0.693]
    """
    call = Call("contrastive_loss")
    similarity = call.input("similarity", similarity)
    shape = similarity.shape
    if len(shape) != 2 or shape[0] > shape[1]:
        raise ValueError(f"contrastive_loss: similarity has shape {shape}; it takes (N, M), with M at least N")
    diagonal = Array(0, layout(shape[:1], (1,), INDEX, 0), similarity.owner)
    return against_labels(call, "similarity", similarity, diagonal, None, reduction, return_grad, grad_scale, out)
