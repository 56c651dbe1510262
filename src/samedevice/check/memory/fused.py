"""Functions for which CUDA picks other kernels than the CPU, and so keeps other tensors.

Attention, recurrent layers and RMS norm are one fused kernel there. Here each is an autograd
function that allocates and saves what that kernel does. The CPU's own version supplies the values,
off the books, and runs again in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd import forward_ad
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend, sdpa_kernel

from samedevice.check.findings.causes import Cause
from samedevice.check.memory import workspaces
from samedevice.check.memory.ledger import gpu_of, off_the_books, storage_of
from samedevice.check.memory.placeholders import is_unknown, mark_unknown
from samedevice.check.memory.sizes import MIB, round_up
from samedevice.check.memory.usage import WORKSPACE
from samedevice.check.simulator.faults import refuse
from samedevice.check.simulator.state import CPU, machine, thread
from samedevice.check.simulator.tags import PLAIN_TYPES, operands

_HALVES = (torch.float16, torch.bfloat16)
_FEW = 1 << 14
"""Elements. A kernel with no larger operand is computed even without values."""
Function = Callable[..., Any]


class Kernel:
    """What one call of a fused kernel allocates. The tensors that it makes need hold no values."""

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and what is saved beside the inputs."""
        raise NotImplementedError

    def backward(self, inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        """A gradient for each input that can have one. `gradient` is the first result's."""
        raise NotImplementedError


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = kernel.forward(*inputs)
        ctx.kernel, ctx.count, ctx.random_state = kernel, len(inputs), _random_state()
        ctx.save_for_backward(*inputs, *saved)
        _fill(outputs, inputs, lambda: kernel.compute(*inputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[: ctx.count]
        with DisableTorchFunction():
            wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
            if torch.is_grad_enabled():  # for a second derivative, which only the CPU's has
                results = dict(
                    zip(wanted, _differentiate(ctx, inputs, wanted, gradients), strict=True)
                )
            else:
                made = ctx.kernel.backward(inputs, gradients[0])
                results = {index: made[index] for index in wanted}
                _fill(
                    list(results.values()),
                    (*inputs, *gradients),
                    lambda: _differentiate(ctx, inputs, wanted, gradients),
                )
        return None, *map(results.get, range(ctx.count))


def _differentiate(
    ctx: Any, inputs: Sequence[Tensor], wanted: list[int], gradients: Sequence[Tensor]
) -> Sequence[Tensor]:
    keeps_graph, state = torch.is_grad_enabled(), _random_state()
    torch.default_generator.set_state(ctx.random_state)  # so that dropout drops the same
    try:
        with torch.enable_grad():
            leaves = [t.view_as(t) if keeps_graph else t.detach() for t in inputs]
            chosen = [leaves[index].requires_grad_() for index in wanted]
            pairs = zip(ctx.kernel.compute(*leaves), gradients, strict=True)
            outputs, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    finally:
        torch.default_generator.set_state(state)
    # Not `torch.autograd.grad`, which the simulator would take for a pass of the program's own.
    found = torch.autograd.Variable._execution_engine.run_backward(
        outputs, given, keeps_graph, keeps_graph, tuple(chosen), True, False
    )
    pairs = zip(found, chosen, strict=True)
    return [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in pairs]


def _random_state() -> Tensor:
    with off_the_books():
        return torch.default_generator.get_state()


def _fill(
    targets: Sequence[Tensor], given: Sequence[Tensor], compute: Callable[[], Sequence[Tensor]]
) -> None:
    is_cheap = all(t.numel() <= _FEW and not is_unknown(t) for t in given)
    if is_cheap or not machine.active or machine.memory.options.values:
        with off_the_books():
            for target, value in zip(targets, compute(), strict=True):
                target.copy_(value)
    else:
        mark_unknown(targets)
        for target in targets:
            if target.nbytes <= MIB:  # later operators may really run on it
                with off_the_books():
                    target.zero_()


@contextmanager
def _borrowing(near: Tensor, *sizes: int) -> Iterator[None]:
    storage = storage_of(near)
    device = CPU if storage is None or not machine.active else gpu_of(storage)
    borrowed = []
    try:
        for size in sizes if device != CPU else ():
            borrowed.append(machine.memory.allocate(device, size, WORKSPACE))
        yield
    finally:
        for allocation in reversed(borrowed):
            machine.memory.free(allocation)


def _use_briefly(near: Tensor, *sizes: int) -> None:
    with _borrowing(near, *sizes):
        pass


def _bytes(near: Tensor, count: int) -> Tensor:
    return near.new_empty(count, dtype=torch.uint8)


def _copy_size(tensor: Tensor) -> int:
    return 0 if tensor.is_contiguous() else tensor.nbytes


def _are_dense(tensors: Sequence[Tensor]) -> bool:
    return all(
        type(t) in PLAIN_TYPES and t.layout is torch.strided and not t.is_nested and t.numel()
        for t in tensors
    )


def _can_stand_in(tensors: Sequence[Tensor]) -> bool:
    """Transforms and tracers must see real operators, and a graph could not repeat its dropout."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (is_transformed or torch._C._is_tracing() or thread.capture) and _are_dense(tensors)


class _Attention(Kernel):
    def __init__(self, name: str, attend: Function) -> None:
        self._name, self._attend = name, attend

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [self._attend(*inputs)]

    def _result(self, like: Tensor, width: int) -> Tensor:
        """cuDNN follows its operand's layout. The others put the heads inside the sequence."""
        batch, heads, length, _ = like.shape
        if self._name == "cudnn" and like.stride(1) > like.stride(2):
            return like.new_empty(batch, heads, length, width)
        return like.new_empty(batch, length, heads, width).transpose(1, 2)

    def forward(self, *inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        query, _, value = inputs[:3]
        output = self._result(query, value.size(-1))
        if not any(tensor.requires_grad for tensor in inputs):
            return [output], []
        statistics = workspaces.attention_statistics(self._name, *query.shape[:3])
        return [output], [output, _bytes(query, statistics)]

    def backward(self, inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        query, key = inputs[:2]
        copy = 0 if self._name == "cudnn" else _copy_size(gradient.transpose(1, 2))
        with _borrowing(query, copy):
            results = [self._result(tensor, tensor.size(-1)) for tensor in inputs[:3]]
            results += [mask.new_empty(mask.shape) for mask in inputs[3:] if mask.requires_grad]
            if query.dtype is torch.float32:  # the gradient times the output
                _use_briefly(query, gradient.nbytes)
            _use_briefly(query, workspaces.attention_backward(self._name, query.shape, key.shape))
        return results


def _attention_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, grouped: bool
) -> str | None:
    """The fused kernel that the card would choose, if any."""
    card, (*_, width), tensors = machine.memory.options.kernels, query.shape, (query, key, value)
    if any(t.dim() != 4 or t.stride(-1) != 1 for t in tensors):
        return None
    same_heads = query.size(1) == key.size(1)
    if not (
        key.shape[:3] == value.shape[:3]
        and (query.size(0), width) == (key.size(0), key.size(-1))
        and (same_heads or (grouped and query.size(1) % key.size(1) == 0))
        and (mask is None or (mask.dtype in (torch.bool, query.dtype) and not causal))
    ):
        return None
    is_half = query.dtype is torch.float16 or (query.dtype is torch.bfloat16 and card.has_bfloat16)
    is_aligned = all(t.size(-1) * t.itemsize % 16 == 0 for t in tensors)
    learns_mask = mask is not None and mask.requires_grad
    usable = {
        "cudnn": is_half and is_aligned and width <= 128 and not learns_mask,
        "flash": is_half and mask is None and width == value.size(-1) <= 256,
        "efficient": (is_half or query.dtype is torch.float32) and is_aligned and same_heads,
    }
    enabled = {
        "cudnn": backends.cudnn_sdp_enabled(),
        "flash": backends.flash_sdp_enabled(),
        "efficient": backends.mem_efficient_sdp_enabled(),
    }
    return next((name for name in card.attention_kernels if usable[name] and enabled[name]), None)


def _attention(
    attend: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    def compute(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return attend(query, key, value, mask, dropout_p, is_causal, **options)

    mask, inputs = attn_mask, [query, key, value]
    if not _can_stand_in(inputs) or not query.dtype == key.dtype == value.dtype:
        return compute(query, key, value, mask)
    name = _attention_kernel(query, key, value, mask, is_causal, options.get("enable_gqa", False))
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    if name is None:
        if not backends.math_sdp_enabled() and machine.memory.options.gpu:
            error = "No available kernel. Aborting execution."
            refuse(RuntimeError(error), query, cause=Cause.NO_ATTENTION_KERNEL)
        unfused = torch._scaled_dot_product_attention_math  # the CPU might have a fused kernel
        return unfused(query, key, value, mask, dropout_p, is_causal, **options)[0]
    if mask is not None:
        mask.expand(*query.shape[:3], key.size(2))  # which raises if it does not fit
        if name == "efficient" and any(stride % 8 for stride in mask.stride()[:-1]):
            length = mask.size(-1)
            mask = torch.constant_pad_nd(mask, (0, round_up(length + 1, 8) - length))[..., :length]
        inputs.append(mask)
    return _Fused.apply(_Attention(name, compute), *inputs)[0]


class _Recurrent(Kernel):
    """Its inputs are the sequence, the states and the weights."""

    def __init__(self, shape: workspaces.Recurrence, batch_first: bool, run: Function) -> None:
        self._shape, self._batch_first, self._run = shape, batch_first, run
        self._first_weight = 3 if shape.gates == 4 else 2

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        states, weights = inputs[1 : self._first_weight], inputs[self._first_weight :]
        return self._run(inputs[0], states if len(states) > 1 else states[0], weights)

    def _by_time(self, sequence: Tensor) -> Tensor:
        return sequence.transpose(0, 1) if self._batch_first else sequence

    def forward(self, *inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        sequence, states = self._by_time(inputs[0]), inputs[1 : self._first_weight]
        with _borrowing(sequence, _copy_size(sequence)):
            width = self._shape.directions * states[0].size(-1)
            output = self._by_time(sequence.new_empty(*sequence.shape[:-1], width))
            outputs = [output, *(state.new_empty(state.shape) for state in states)]
            with _borrowing(sequence, self._shape.workspace()):
                return outputs, [output, _bytes(sequence, self._shape.reserve())]

    def backward(self, inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        sequence, weights = self._by_time(inputs[0]), inputs[self._first_weight :]
        # cuDNN overwrites its reserve, so a graph that is retained needs a copy.
        is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        copies = _copy_size(sequence), _copy_size(self._by_time(gradient))
        with _borrowing(sequence, is_retained * self._shape.reserve(), *copies):
            results = [self._by_time(sequence.new_empty(sequence.shape))]
            results += [state.new_empty(state.shape) for state in inputs[1 : self._first_weight]]
            _use_briefly(sequence, self._shape.workspace())
        with _borrowing(sequence, _copy_size(sequence)):
            parts = sequence.new_empty(self._shape.weights).split([w.numel() for w in weights])
            _use_briefly(sequence, self._shape.workspace())
        return results + [part.view_as(w) for part, w in zip(parts, weights, strict=True)]


def _recurrent(gates: int) -> Function:
    def substitute(run: Function, *args: Any, **kwargs: Any) -> Any:
        tensors = operands(args, kwargs)
        is_usual = not kwargs and len(args) >= 8 and isinstance(args[2], list | tuple)
        is_usual = is_usual and len({tensor.dtype for tensor in tensors}) == 1
        if not (is_usual and torch.backends.cudnn.enabled and _can_stand_in(tensors)):
            return run(*args, **kwargs)
        # A packed sequence comes without its batch sizes, and has no `batch_first`.
        sequence, state, weights, _, layers, _, training, bidirectional, *batch_first = args
        last_state = state[-1] if gates == 4 else state
        shape = workspaces.Recurrence(
            gates=gates,
            tokens=sequence.numel() // sequence.size(-1),
            batch=last_state.size(1),
            width=sequence.size(-1),
            hidden=last_state.size(-1),
            layers=layers,
            directions=1 + bidirectional,
            weights=sum(weight.numel() for weight in weights),
            itemsize=sequence.itemsize,
            training=training,
        )
        rest = args[3:]  # the closure outlives the call, so it must hold no tensor
        kernel = _Recurrent(shape, any(batch_first), lambda *given: run(*given, *rest))
        return _Fused.apply(kernel, *tensors)

    return substitute


class _RmsNorm(Kernel):
    def __init__(self, rows: int, normalize: Function) -> None:
        self._rows, self._normalize = rows, normalize

    def compute(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [self._normalize(*inputs)]

    def forward(self, *inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [torch.empty_like(inputs[0])], [_bytes(inputs[0], 4 * self._rows)]

    def backward(self, inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        return [torch.empty_like(tensor) for tensor in inputs]


def _rms_norm(
    norm: Function, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Tensor:
    inputs, shape = [input] if weight is None else [input, weight], torch.Size(normalized_shape)
    is_fused = hasattr(torch, "_fused_rms_norm") and inputs[-1].dtype is input.dtype
    fits = input.shape[-len(shape) :] == shape and (weight is None or weight.shape == shape)
    if not (is_fused and fits and input.is_contiguous() and _can_stand_in(inputs)):
        return norm(input, shape, weight, eps)
    kernel = _RmsNorm(input.numel() // shape.numel(), lambda x, w=None: norm(x, shape, w, eps))
    return _Fused.apply(kernel, *inputs)[0]


def _dropout(drop: Function, input: Tensor, p: float, train: bool) -> Tensor:
    """CUDA keeps a mask of one byte an element, where the CPU keeps floats."""
    if train and 0 < p < 1 and _are_dense([input]):
        return torch.native_dropout(input, p, True)[0]
    return drop(input, p, train)


def _group_norm(normalize: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return normalize(input.contiguous(), *args, **kwargs)  # CUDA has no kernel for channels last


def _cross_entropy(
    loss: Function, input: Tensor, target: Tensor, weight: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Autocast leaves the log-softmax in half precision, and widens only its result."""
    if not torch.is_autocast_enabled("cuda") or input.dtype is torch.float64:
        return loss(input, target, weight, *args, **kwargs)
    weight = None if weight is None else weight.float()
    if target.is_floating_point() or kwargs or len(args) != 3 or args[2]:
        target = target.float() if target.is_floating_point() else target
        return loss(input.float(), target, weight, *args, **kwargs)
    scores = input.log_softmax(1 if input.dim() > 1 else 0)
    return torch._C._nn.nll_loss_nd(scores.float(), target, weight, *args[:2])


SUBSTITUTES: dict[str, Function] = {
    "scaled_dot_product_attention": _attention,
    "lstm": _recurrent(4),
    "gru": _recurrent(3),
    "rnn_tanh": _recurrent(1),
    "rnn_relu": _recurrent(1),
    "rms_norm": _rms_norm,
    "dropout": _dropout,
    "group_norm": _group_norm,
    "cross_entropy_loss": _cross_entropy,
}
"""Each is given the CPU's function, and then the call's arguments."""

CAST_THEMSELVES = frozenset({"cross_entropy_loss"})
"""Autocast must leave their half-precision arguments alone."""
