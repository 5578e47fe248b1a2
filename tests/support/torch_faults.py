"""A fault in torch for each check of the `torch` family. This module runs on the suite's ranks.

A fault is in place only while its own check runs, so one launch shows that each check catches its
own. Where it can, a fault is in one type, one reduce operation or one root alone.
"""

import importlib
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol
from torch.distributed import checkpoint
from torch.distributed.fsdp import FSDPModule

OPS = dist.ReduceOp
DDP = torch.nn.parallel.DistributedDataParallel


def under(world, fault, job, arguments):
    """Runs a check's job while the fault is planted."""
    module, _, name = job.rpartition(".")
    work = getattr(importlib.import_module(f".{module}", __package__), name)
    with FAULTS[fault]:
        return work(world, **arguments)


def around(owner, name, wrapper):
    """Replaces a function with `wrapper`, which gets the right one before its arguments."""
    right = getattr(owner, name)
    return patch.object(owner, name, lambda *given, **named: wrapper(right, *given, **named))


def mistakes(name, asked, done):
    def call(right, *given, op=OPS.SUM, **named):
        return right(*given, op=done if op == asked else op, **named)

    return around(dist, name, call)


def spoils(name, when=lambda tensor: True):
    """Makes a collective leave the last element of its output as 0."""

    def call(right, output, *given, **named):
        right(output, *given, **named)
        tensor = output[-1] if isinstance(output, list) else output
        if when(tensor):
            tensor[(-1,) * tensor.dim()] = 0

    return around(dist, name, call)


def refuse(words):
    raise RuntimeError(words)


def raises(name, words, when=lambda tensor: True):
    def call(right, tensor, *given, **named):
        if when(tensor):
            refuse(words)
        return right(tensor, *given, **named)

    return around(dist, name, call)


def of_type(dtype):
    return lambda tensor: tensor.dtype == dtype


def ignores_splits(right, output, given, *splits, **named):
    if not splits:
        right(output, given, **named)


def gathers_backwards(right, tensor, results, root, **named):
    right(tensor, results and results[::-1], root, **named)


def scatters_backwards(right, tensor, pieces, root, **named):
    right(tensor, pieces and pieces[::-1], root, **named)


def works_on_a_copy(right, tensor, async_op=False, **named):
    return right(tensor.clone() if async_op else tensor, async_op=async_op, **named)


def scales_by_the_whole_world(right, tensor, group):
    right(tensor, op=OPS.AVG, group=group)
    tensor *= dist.get_world_size()


def grows_a_dimension(right, tensor, **named):
    right(tensor, **named)
    tensor.unsqueeze_(0)


def sums_under_autocast(right, model, *given):
    return right(model, *given) * (dist.get_world_size() if torch.is_autocast_enabled("cpu") else 1)


def clips_by_the_largest_element(right, parameters, most):
    return right(parameters, most, norm_type="inf")


def clips_by_the_local_norm(right, parameters, most):
    gradients = [it.grad.to_local() for it in parameters]
    norm = torch.cat([it.reshape(-1) for it in gradients]).norm()
    for gradient in gradients:
        gradient.mul_(most / norm)


def forgets_earlier_passes(right, model, wanted):
    right(model, True)
    if wanted:
        model.zero_grad()


def gathers_bfloat16_too_large(right, output_tensor, input_tensor, **named):
    factor = 1.25 if input_tensor.dtype == torch.bfloat16 else 1
    return right(output_tensor, input_tensor * factor, **named)


def loads_no_optimizer(right, state, **named):
    right({"model": state["model"]}, **named)


def loads_only_in_a_world_of_the_same_size(right, state, process_group, **named):
    if process_group.size() == dist.get_world_size():
        right(state, process_group=process_group, **named)


def compiles_to_a_gradient_too_large(right, model):
    def backend(graph, inputs):
        return lambda *given: tuple(it * 1.01 for it in graph(*given))

    torch.compiler.reset()
    return right(model, backend=backend)


def averages(right, tensor, reduceOp, *given, **named):
    return right(tensor, "avg", *given, **named)


def loses_one_product(right, a, b):
    product = right(a, b)
    product[3, 5] += 1
    return product


def without_compiling(right, model):
    return model


FAULTS = {
    "torch/allreduce-sum": spoils("all_reduce", lambda it: it.numel() > 10_000),
    "torch/allreduce-avg": mistakes("all_reduce", OPS.AVG, OPS.SUM),
    "torch/allreduce-product": spoils("all_reduce", of_type(torch.int8)),
    "torch/allreduce-min": mistakes("all_reduce", OPS.MIN, OPS.MAX),
    "torch/allreduce-max": spoils("all_reduce", of_type(torch.bfloat16)),
    "torch/allreduce-band": mistakes("all_reduce", OPS.BAND, OPS.MIN),
    "torch/allreduce-bor": mistakes("all_reduce", OPS.BOR, OPS.BXOR),
    "torch/allreduce-bxor": mistakes("all_reduce", OPS.BXOR, OPS.BOR),
    "torch/allreduce-premul-sum": mistakes("all_reduce", OPS.PREMUL_SUM, OPS.SUM),
    "torch/reduce": mistakes("reduce", OPS.PRODUCT, OPS.SUM),
    "torch/reducescatter": spoils("reduce_scatter", of_type(torch.float64)),
    "torch/reducescatter-single": mistakes("reduce_scatter_single", OPS.AVG, OPS.SUM),
    "torch/broadcast": around(dist, "broadcast", lambda right, it, _, group: right(it, 0, group)),
    "torch/allgather": spoils("all_gather", of_type(torch.float16)),
    "torch/allgather-single": spoils("all_gather_single", of_type(torch.int64)),
    "torch/gather": around(dist, "gather", gathers_backwards),
    "torch/scatter": around(dist, "scatter", scatters_backwards),
    "torch/alltoall": spoils("all_to_all", of_type(torch.uint8)),
    "torch/alltoall-single": around(dist, "all_to_all_single", ignores_splits),
    "torch/barrier": patch.object(dist, "barrier", Mock()),
    "torch/objects": patch.object(dist, "broadcast_object_list", Mock()),
    "torch/send-recv": patch.object(dist, "batch_isend_irecv", lambda batch: []),
    "torch/subgroups": around(dist, "all_reduce", scales_by_the_whole_world),
    "torch/async": around(dist, "all_reduce", works_on_a_copy),
    "torch/ddp-bf16": around(DDP, "forward", sums_under_autocast),
    "torch/ddp-clipping": around(torch.nn.utils, "clip_grad_norm_", clips_by_the_largest_element),
    "torch/fsdp": mistakes("reduce_scatter_single", OPS.AVG, OPS.SUM),
    "torch/fsdp-bf16": around(dist, "all_gather_single", gathers_bfloat16_too_large),
    "torch/fsdp-accumulation": around(
        FSDPModule, "set_requires_gradient_sync", forgets_earlier_passes
    ),
    "torch/fsdp-clipping": around(torch.nn.utils, "clip_grad_norm_", clips_by_the_local_norm),
    "torch/dtensor": around(funcol, "all_reduce", averages),
    "torch/tensor-parallel": around(funcol, "all_reduce", averages),
    "torch/checkpoint": around(checkpoint, "load", loads_no_optimizer),
    "torch/checkpoint-reshard": around(checkpoint, "load", loads_only_in_a_world_of_the_same_size),
    "torch/compile": around(torch, "compile", compiles_to_a_gradient_too_large),
    "node/matmul": around(torch, "matmul", loses_one_product),
    "edge/torch-reducescatter-ops": mistakes("reduce_scatter", OPS.MAX, OPS.MIN),
    "edge/torch-empty": around(dist, "all_reduce", grows_a_dimension),
    "edge/torch-scalar": spoils("broadcast", lambda it: not it.dim()),
    "edge/torch-transposed": spoils("all_reduce", lambda it: not it.is_contiguous()),
    "edge/torch-strided": spoils("all_gather", lambda it: not it.is_contiguous()),
    # What a stack lacks, and breakage that looks like it.
    "no type": raises("all_reduce", "Invalid scalar type", of_type(torch.bfloat16)),
    "no average": around(
        dist, "all_reduce", lambda *_: refuse("Cannot use ReduceOp.AVG with Gloo")
    ),
    "no compiling": around(torch, "compile", without_compiling),
    "no DTensor": patch.object(torch.distributed.tensor, "DTensor", None),
    "no reduce-scatter": raises("reduce_scatter_single", "does not support _reduce_scatter_base"),
    "a type that is refused late": raises(
        "all_reduce", "Invalid scalar type", lambda it: it.dtype == torch.bfloat16 and len(it) == 1
    ),
}
