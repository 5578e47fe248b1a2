"""Follows a script's forward passes, backward passes and optimizer steps, and writes them down.

A *turn* is the outermost call that steps one optimizer: that of DeepSpeed's engine, of a GradScaler
or of the optimizer itself. Weights are read around it. Gradients are read at the innermost
optimizer, where they have been reduced, unscaled and clipped. A *step* ends when an optimizer takes
its second turn in it.

Each process appends JSON lines to a file of its own; `divergence/recording.py` reads them.
"""

from __future__ import annotations

import functools
import json
import math
import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Iterator, NoReturn, Sequence

import torch

from ..events import own_file
from .circumstances import has_kinks, random_state, settings
from .parameters import Piece, Registry, Tracked, master_copies
from .summaries import Part, fingerprint, local_part, precision, samples, sketch, totals

_MOST_BATCHES = 64  # Of one step.
_MOST_SKIPPED = 40  # A loss scale has come down from any height by then.
_TF32 = 2.0**-10


def _compiling() -> bool:
    return False


_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", _compiling)


def _aside(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a method of the recorder from torch.compile, and its errors from the script."""

    @functools.wraps(method)
    def guarded(recorder: Recorder, *arguments: Any) -> Any:
        try:
            return method(recorder, *arguments)
        except Exception:
            traceback.print_exc()
            recorder.finish(trouble=traceback.format_exc().strip().rpartition("\n")[2])

    uncompiled: Callable[..., Any] = getattr(torch, "_disable_dynamo", lambda it: it)(guarded)
    return uncompiled


class Recorder:
    """Records `steps` steps into `directory`, and then holds the process still."""

    def __init__(self, directory: Path, steps: int, rank: int) -> None:
        self._directory, self._steps, self._rank = directory, steps, rank
        self._registry = Registry()
        self._step, self._skipped, self._backwards = 1, 0, 0
        self._known: set[int] = set()  # The optimizers that have ever had a turn.
        self._stepped: set[int] = set()
        self._since = _nothing_yet()
        self._turn: dict[str, Any] = {}
        self._before: list[tuple[Tracked, dict[str, Any]]] = []
        self._copies: dict[int, list[Piece]] = {}
        self._scaled_by = 1.0
        self._has_begun = self._has_kinks = False
        self.depth = 0
        self.in_backward = self.is_reading = False
        self.wants_input = True
        self.types: set[Any] = set()

    def note_input(self, tensors: Sequence[Any]) -> None:
        self.wants_input = False
        if len(self._since["inputs"]) < _MOST_BATCHES:
            self._since["inputs"].append([fingerprint(it) for it in tensors[:4]])
        if not (self._since["draws"] or self._since["backwards"]):
            self._since["draws"].append(random_state())

    @_aside
    def note_backward(self, roots: Any) -> None:
        self._backwards += 1
        self._has_begun = self.wants_input = True
        self._since["backwards"] += 1
        root = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
        if len(self._since["draws"]) == 1:
            self._since["draws"].append(random_state())
        if self._step == 1:
            self._has_kinks = self._has_kinks or has_kinks(root)
        if torch.is_tensor(root) and root.numel() == 1:
            self._since["loss"] += sum(local_part(root).values.tolist()) / self._scaled_by
            self._since["losses"] += 1

    @_aside
    def note_scale(self, scaler: Any) -> None:
        self._since["scale"] = self._scaled_by = float(scaler.get_scale())

    @_aside
    def note_clipping(self, norm: Any, limit: Any) -> None:
        if len(self._since["clipped"]) < _MOST_BATCHES:
            size = sum(local_part(norm).values.tolist()) if torch.is_tensor(norm) else float(norm)
            self._since["clipped"].append([size, float(limit)])

    @_aside
    def begin_turn(self, owner: Any, has_closure: bool) -> bool:
        """Reads the weights that an optimizer or engine is about to change.

        Returns False for a step without gradients, by which a framework makes an optimizer's state.
        """
        is_engine = isinstance(owner, torch.nn.Module)
        parameters = [it for _, it in owner.module.named_parameters()] if is_engine else _of(owner)
        if not (self._has_begun or has_closure or is_engine or any(map(_has_gradient, parameters))):
            return False
        if id(owner) in self._stepped:
            self._end_step()
        self._copies = master_copies(owner.optimizer) if is_engine else {}
        new = self._registry.add(parameters)
        self._turn = {
            "new": [[it.number, it.name, it.size, _read(it.weights(), it)] for it in new],
            "settings": [],
            **{kind: {} for kind in ("gradient", "update", "master")},
        }
        tracked = filter(None, map(self._registry.get, parameters))
        self._before = [(it, _state(it.weights(), it)) for it in tracked]
        return True

    @_aside
    def read_gradients(self, optimizer: Any) -> None:
        scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales for itself.
        scale = float(scale) if isinstance(scale, torch.Tensor) else 1.0
        overflowed = getattr(optimizer, "found_inf", None)
        self._turn["applied"] = not (isinstance(overflowed, torch.Tensor) and overflowed.any())
        self._turn["settings"] = sorted({*self._turn["settings"], *settings(optimizer)})
        for tracked, part in self._parts(optimizer, lambda it: it.grad):
            square, *sums = totals(part)
            values = [it and it / scale for it in samples(part, tracked.samples)]
            self._turn["gradient"][tracked.number] = {
                "place": part.place,
                "values": values,
                "totals": [square / scale**2, *(it / scale for it in sums)],
            }

    @_aside
    def read_masters(self, optimizer: Any, before: Any) -> Any:
        """Returns the state of the master copies. Given an earlier one, it records the change."""
        parts = list(self._parts(optimizer, lambda it: it if id(it) in self._copies else None))
        now = {tracked.number: _state(part, tracked) for tracked, part in parts}
        for tracked, part in parts if before else ():
            change = _change(part, before[tracked.number], now[tracked.number])
            self._turn["master"][tracked.number] = change
        return now

    @_aside
    def end_turn(self, owner: Any, may_skip: bool) -> None:
        """Writes the turn down. One that overflowed is only counted, as a loss scale settles so."""
        turn, self._turn = self._turn, {}
        if isinstance(owner, torch.nn.Module):
            self._note_engine(owner)
        if may_skip and not turn.pop("applied", False) and self._skipped < _MOST_SKIPPED:
            self._skipped += 1
            self._since = {**_nothing_yet(), "skipped": self._since["skipped"] + 1}
            self._write(new=turn["new"])
            return
        for tracked, before in self._before:
            part = tracked.weights()
            turn["update"][tracked.number] = _change(part, before, _state(part, tracked))
        eps = max([*map(precision, self.types), *(it["eps"] for it in turn["update"].values()), 0])
        if any(it.parameter.is_cuda and _uses_tf32(it.parameter) for it, _ in self._before):
            eps = max(eps, _TF32)
        turn.update(eps=eps, kinks=self._has_kinks)
        self._write(step=self._step, phase=self._backwards, **turn, **self._since)
        self._since = _nothing_yet()
        self._known.add(id(owner))
        self._stepped.add(id(owner))
        # Only after the first step is it known how many optimizers there are.
        if self._step == self._steps > 1 and self._stepped == self._known:
            self.finish()

    def finish(self, trouble: str = "") -> NoReturn:
        """Waits to be ended. To exit would cut off ranks that are still in their last step, and
        would run the script's own ending, which may save a checkpoint."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        self._write(done=True, trouble=trouble)
        while self._directory.exists():
            time.sleep(0.2)
        os._exit(0)

    def _end_step(self) -> None:
        if self._step == self._steps:
            self.finish()
        self._step, self._backwards = self._step + 1, self._since["backwards"]
        self._stepped.clear()

    def _note_engine(self, engine: Any) -> None:
        inner = engine.optimizer
        scale = getattr(inner, "cur_scale", None) or getattr(inner, "loss_scale", None) or 1
        self._since["scale"] = float(scale)
        self._since["loss"] /= float(scale)
        norm, limit = getattr(inner, "_global_grad_norm", None), engine.gradient_clipping()
        if norm and limit:
            self._since["clipped"] = [[float(norm), float(limit)]]

    def _parts(self, optimizer: Any, of: Callable[[Any], Any]) -> Iterator[tuple[Tracked, Part]]:
        """Yields each parameter's part of a tensor that goes with the optimizer's own."""
        for own in _of(optimizer):
            tensor, whole = of(own), self._registry.get(own)
            if tensor is None:
                continue
            if whole:
                yield whole, local_part(tensor)
            for piece in self._copies.get(id(own), ()):
                tracked = self._registry.get(piece.parameter)
                if tracked:
                    yield tracked, piece.within(tensor)

    def _write(self, **fields: Any) -> None:
        rank, size = self._rank, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        with own_file(self._directory, ".steps").open("a") as file:
            file.write(json.dumps({"rank": rank, "size": size, **fields}) + "\n")
        if fields.get("done"):
            Path(file.name).with_suffix(f".{0 if fields['trouble'] else size}.done").touch()


def _nothing_yet() -> dict[str, Any]:
    counts = dict.fromkeys(("backwards", "losses", "skipped"), 0)
    return {**counts, "loss": 0.0, "scale": 1.0, "inputs": [], "clipped": [], "draws": []}


def _of(optimizer: Any) -> list[Any]:
    return [it for group in optimizer.param_groups for it in group["params"]]


def _has_gradient(parameter: Any) -> bool:
    return parameter.grad is not None and bool(totals(local_part(parameter.grad))[0])


def _uses_tf32(parameter: Any) -> bool:
    try:
        convolves = parameter.dim() > 2 and torch.backends.cudnn.allow_tf32
        return bool(convolves or torch.backends.cuda.matmul.allow_tf32)
    except RuntimeError:  # The script has chosen a precision through the newer settings.
        return True


def _read(part: Part, tracked: Tracked) -> dict[str, Any]:
    values = _finite(samples(part, tracked.samples))
    return {"place": part.place, "values": values, "eps": precision(part.values.dtype)}


def _state(part: Part, tracked: Tracked) -> dict[str, Any]:
    """Returns what a change of weights is measured by. A frozen tensor is only sampled."""
    whole = {"sketch": sketch(part)} if tracked.parameter.requires_grad else {}
    return {"values": samples(part, tracked.samples), **whole}


def _finite(weights: Sequence[Any]) -> list[Any]:
    """Puts 0 for each weight that is not finite. It may be so by design, to forbid a choice."""
    return [it if it is None or math.isfinite(it) else 0.0 for it in weights]


def _moved(old: float, new: float) -> float:
    return new - old if math.isfinite(old) else 0.0


def _change(part: Part, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    changes = {
        name: [
            None if None in (old, new) else _moved(old, new) for old, new in zip(it, after[name])
        ]
        for name, it in before.items()
        if name in after
    }
    eps = precision(part.values.dtype)
    return {"place": part.place, **changes, "weights": _finite(after["values"]), "eps": eps}


def hook_torch(recorder: Recorder) -> None:
    """Hooks modules, autocast, autograd, clipping, GradScaler and each class of optimizer."""
    _hook_forward(recorder)
    _hook_autocast(recorder)
    _hook_backward(recorder)
    _hook_clipping(recorder)
    amp = getattr(torch, "amp", None)
    _hook_scaler(recorder, getattr(amp, "GradScaler", None) or torch.cuda.amp.GradScaler)
    for name in ("__init__", "__setstate__"):
        _hook_new_optimizers(recorder, name)


def hook_deepspeed(recorder: Recorder, module: Any) -> None:
    """Makes the engine's step one turn. It steps its optimizer once for each partition."""
    original = module.DeepSpeedEngine._take_model_step

    @functools.wraps(original)
    def step(engine: Any, *arguments: Any, **named: Any) -> Any:
        call = functools.partial(original, engine, *arguments, **named)
        return _turn(recorder, engine, call, skips=lambda: getattr(engine.optimizer, "overflow", 0))

    module.DeepSpeedEngine._take_model_step = step
    if hasattr(module, "clip_grad_norm_"):  # Its own, for an engine without ZeRO.
        module.clip_grad_norm_ = _noted_clipping(recorder, module.clip_grad_norm_)


def _turn(
    recorder: Recorder,
    owner: Any,
    call: Callable[[], Any],
    has_closure: bool = False,
    skips: Callable[[], object] = bool,
) -> Any:
    """Makes the call, and records it as a turn unless it is within one."""
    is_outermost = not recorder.depth
    is_recorded = is_outermost and recorder.begin_turn(owner, has_closure)
    recorder.is_reading = is_recorded if is_outermost else recorder.is_reading
    recorder.depth += 1
    try:
        result = call()
    finally:
        recorder.depth -= 1
    if is_recorded:
        recorder.end_turn(owner, bool(skips()))
    return result


def _hook_new_optimizers(recorder: Recorder, name: str) -> None:
    original = getattr(torch.optim.Optimizer, name)

    @functools.wraps(original)
    def made(optimizer: Any, *arguments: Any, **named: Any) -> Any:
        for kind in type(optimizer).__mro__:
            step = vars(kind).get("step")
            is_new = callable(step) and not getattr(step, "is_recorded", False)
            if is_new and kind is not torch.optim.Optimizer:
                kind.step = _recorded_step(recorder, step)  # type: ignore[attr-defined]
        return original(optimizer, *arguments, **named)

    setattr(torch.optim.Optimizer, name, made)


def _recorded_step(recorder: Recorder, original: Any) -> Any:
    @functools.wraps(original)
    def step(optimizer: Any, *arguments: Any, **named: Any) -> Any:
        closure = arguments[0] if arguments and callable(arguments[0]) else named.get("closure")
        unread = [optimizer]

        def reading(*given: Any, **options: Any) -> Any:
            loss = closure(*given, **options)  # type: ignore[misc]
            if unread:  # A line search goes on to call it at other weights.
                recorder.read_gradients(unread.pop())
            return loss

        def call() -> Any:
            if not recorder.is_reading:
                return original(optimizer, *arguments, **named)
            before = recorder.read_masters(optimizer, None)
            if closure is None:
                recorder.read_gradients(optimizer)
                result = original(optimizer, *arguments, **named)
            elif "closure" in named:
                result = original(optimizer, *arguments, **{**named, "closure": reading})
            else:
                result = original(optimizer, reading, *arguments[1:], **named)
            recorder.read_masters(optimizer, before)
            return result

        return _turn(recorder, optimizer, call, closure is not None)

    step.is_recorded = True  # type: ignore[attr-defined]
    return step


def _hook_scaler(recorder: Recorder, kind: Any) -> None:
    scale, step = kind.scale, kind.step

    @functools.wraps(scale)
    def scaling(scaler: Any, *arguments: Any, **named: Any) -> Any:
        recorder.note_scale(scaler)
        return scale(scaler, *arguments, **named)

    @functools.wraps(step)
    def stepping(scaler: Any, optimizer: Any, *arguments: Any, **named: Any) -> Any:
        call = functools.partial(step, scaler, optimizer, *arguments, **named)
        has_closure = any(map(callable, [*arguments, *named.values()]))
        return _turn(recorder, optimizer, call, has_closure, scaler.is_enabled)

    kind.scale, kind.step = scaling, stepping


def _hook_forward(recorder: Recorder) -> None:
    def before_forward(_module: Any, arguments: Sequence[Any]) -> None:
        if _compiling() or recorder.in_backward or not torch.is_grad_enabled():
            return
        tensors = [it for it in arguments if type(it) is torch.Tensor]
        if tensors:
            recorder.types.add(tensors[0].dtype)
        tensors = [it for it in tensors if it.grad_fn is None]  # An activation is no data.
        if tensors and recorder.wants_input and not torch.jit.is_tracing():
            # Inputs only explain a finding, and those of vmap or a meta device have no values.
            with suppress(Exception):
                recorder.note_input(tensors)

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)


def _hook_autocast(recorder: Recorder) -> None:
    """Notes the precision of each autocast region, also of one that is compiled."""
    kind = getattr(torch, "autocast", None) or torch.cuda.amp.autocast
    original = kind.__enter__

    @functools.wraps(original)
    def enter(region: Any) -> Any:
        if region._enabled:
            recorder.types.add(getattr(region, "fast_dtype", torch.float16))
        return original(region)

    kind.__enter__ = enter


def _hook_backward(recorder: Recorder) -> None:
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*arguments: Any, **named: Any) -> Any:
        if recorder.in_backward:  # A checkpointed block has a backward pass of its own.
            return original(*arguments, **named)
        recorder.note_backward(arguments[0] if arguments else named.get("tensors"))
        recorder.in_backward = True
        try:
            return original(*arguments, **named)
        finally:
            recorder.in_backward = False

    torch.autograd.backward = backward


def _hook_clipping(recorder: Recorder) -> None:
    """Notes the gradients' norm before it is clipped, since clipping hides a wrong scale."""
    utils: Any = torch.nn.utils
    clip = _noted_clipping(recorder, utils.clip_grad_norm_)
    utils.clip_grad_norm_ = utils.clip_grad.clip_grad_norm_ = clip
    if hasattr(utils, "clip_grads_with_norm_"):
        original = utils.clip_grads_with_norm_

        @functools.wraps(original)
        def by_norm(
            parameters: Any, max_norm: Any, total_norm: Any, *rest: Any, **named: Any
        ) -> Any:
            recorder.note_clipping(total_norm, max_norm)
            return original(parameters, max_norm, total_norm, *rest, **named)

        utils.clip_grads_with_norm_ = by_norm


def _noted_clipping(recorder: Recorder, original: Any) -> Any:
    @functools.wraps(original)
    def clip(parameters: Any, max_norm: Any, *arguments: Any, **named: Any) -> Any:
        norm = original(parameters, max_norm, *arguments, **named)
        recorder.note_clipping(norm, max_norm)
        return norm

    return clip
