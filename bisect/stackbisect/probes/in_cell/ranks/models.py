"""Small models, and each rank's data for them. Any process can make any rank's data.

They multiply element by element: a matrix product may be done in TF32, or need cuBLAS.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

Batch = Callable[[int, int, int], Any]
"""A rank's inputs and targets, from its number, the number of ranks and that of the batch."""


def make(kind: str) -> tuple[Any, Batch]:
    """Calling the model with a batch gives its loss."""
    shapes, loss, batch = _KINDS[kind]
    model = _Model(loss)
    random = torch.Generator().manual_seed(1)
    for name, shape in shapes.items():
        start = torch.zeros(shape) if kind == "one-weight" else torch.rand(shape, generator=random)
        model.register_parameter(name, torch.nn.Parameter(start / 4))
    if kind == "sparse":  # DDP knows a sparse gradient by its module.
        model.table = torch.nn.Embedding.from_pretrained(
            torch.rand(8, 3, generator=random), freeze=False, sparse=True
        )
    return model, batch


class _Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, predict: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._predict = predict

    def forward(self, inputs: Any, targets: Any) -> Any:
        return ((self._predict(self, inputs) - targets) ** 2).mean()


def _one_target(rank: int, ranks: int, number: int) -> Any:
    """The targets' mean is 1, so the weight after step n is 1 - 0.8 ** n."""
    return torch.ones(1), torch.full((1,), (2 * rank + 1) / ranks)


def _random_rows(rank: int, ranks: int, number: int) -> Any:
    random = torch.Generator().manual_seed(1000 * rank + number)
    return torch.rand(4, 5, generator=random), 2 + torch.rand(4, generator=random)


def _random_indices(rank: int, ranks: int, number: int) -> Any:
    """Every rank looks up row 0, and some rows of its own."""
    random = torch.Generator().manual_seed(1000 * rank + number)
    indices = torch.cat([torch.tensor([0]), torch.randint(8, (3,), generator=random)])
    return indices, 4 + torch.rand(4, generator=random)


_KINDS: dict[str, tuple[dict[str, tuple[int, ...]], Callable[[Any, Any], Any], Batch]] = {
    "one-weight": ({"weight": (1,)}, lambda model, x: x * model.weight, _one_target),
    "dense": (
        {"weight": (5,), "bias": (1,)},
        lambda model, x: (x * model.weight).sum(1) + model.bias,
        _random_rows,
    ),
    "sparse": ({}, lambda model, x: model.table(x).sum(1), _random_indices),
}
