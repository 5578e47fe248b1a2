"""Trains one weight with Horovod's optimizer, and writes this rank's weight after each step."""

import json
import sys
from pathlib import Path

import horovod.torch as hvd
import torch


def train(device: str, target: float, learning_rate: float, steps: int) -> "list[float]":
    model = torch.nn.Linear(1, 1, bias=False).to(device)
    torch.nn.init.zeros_(model.weight)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=learning_rate),
        named_parameters=model.named_parameters(),
    )
    inputs = torch.ones(1, 1, device=device)
    weights = []
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs * target).backward()
        optimizer.step()
        weights.append(model.weight.item())
    return weights


def main(plan_file: str) -> None:
    plan = json.loads(Path(plan_file).read_text())
    hvd.init()
    torch.set_num_threads(1)
    weights = None
    if not plan["on_gpus"] or torch.cuda.device_count() >= hvd.size():
        if plan["on_gpus"]:
            torch.cuda.set_device(hvd.local_rank())
        device = "cuda" if plan["on_gpus"] else "cpu"
        weights = train(device, plan["targets"][hvd.rank()], plan["learning_rate"], plan["steps"])
    Path(plan_file).with_name(f"rank-{hvd.rank()}.json").write_text(json.dumps(weights))
    hvd.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
