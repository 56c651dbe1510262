"""The named causes, and making a finding of one. Each has an entry in docs/causes.md.

Texts may use {name} and {device} of the stray tensor, {other} for the device that it
met, and {detail}, whose meaning is the cause's own.
"""

from collections.abc import Sequence
from enum import Enum

from samedevice.check.findings.frames import blamed
from samedevice.check.findings.report import Finding, Location, TensorFacts


class Cause(Enum):
    """A cause's stable name, what happened, and what to do about it."""

    # Why a tensor was on the wrong device.
    LAYER_BUILT_IN_FORWARD = (
        "layer-built-in-forward",
        "{name} belongs to a layer that was built during `forward`, after the model was moved",
        "build the layer in `__init__`; if its size is only known later, use a lazy layer such "
        "as `nn.LazyLinear`. Moving it in `forward` would hide the error, but it would never train",
    )
    MODULE_IN_PLAIN_CONTAINER = (
        "module-in-plain-container",
        "{name} is held in a plain {detail}, where `.to()`, `parameters()` and `state_dict()` "
        "do not look",
        "keep layers in `nn.ModuleList` or `nn.ModuleDict`, and parameters in `nn.ParameterList` "
        "or `nn.ParameterDict`",
    )
    UNREGISTERED_TENSOR = (
        "unregistered-tensor",
        "{name} is a plain attribute; `Module.to()` moves only parameters and buffers",
        'register it with `self.register_buffer("{detail}", tensor)`, or wrap it in '
        "`nn.Parameter` if it should be trained",
    )
    TO_RESULT_DISCARDED = (
        "to-result-discarded",
        "{name} was copied to the GPU at {detail}, and the copy was thrown away",
        "keep the result, as in `x = x.to(device)`: only modules move in place",
    )
    ONLY_COPY_MOVED = (
        "only-copy-moved",
        "a copy of {name} went to the GPU at {detail}, but this line uses the original",
        "move the whole batch once, before both the model and the loss see it: "
        "`batch = samedevice.to_device(batch, device)`",
    )
    BATCH_NOT_MOVED = (
        "batch-not-moved",
        "{name} is part of a batch that was not moved to {other}",
        "move the whole batch once, before both the model and the loss see it: "
        "`batch = samedevice.to_device(batch, device)`",
    )
    DEFAULT_DEVICE_IN_OTHER_THREAD = (
        "default-device-in-other-thread",
        "{name} was made in a thread that has no default device; `torch.set_default_device` "
        "holds only in the thread that called it",
        "pass `device=` where the tensor is made, or call `torch.set_default_device` at the "
        "start of this thread too",
    )
    OPTIMIZER_STATE = (
        "optimizer-state-on-wrong-device",
        "{name} is on {device} and its parameter on {other}; an optimizer's state stays where "
        "the parameters were when the state was made or loaded",
        "move the model first, and only then load the optimizer's state or take its first step",
    )
    OPTIMIZER_OPTION = (
        "optimizer-option-on-wrong-device",
        "the option {name} is a tensor on {device}",
        "keep options such as `lr` and `betas` as Python numbers: convert them with `float()` "
        "when a checkpoint is restored",
    )
    MEMORY_ON_CPU = (
        "memory-made-on-cpu",
        "the recurrent state {name} was made on the CPU, and the network is on {other}",
        "make the state from a tensor that is already there, as in `x.new_zeros(shape)`, or "
        "pass `device=`; do so wherever the state is reset",
    )
    MODULE_NOT_MOVED = (
        "module-not-moved",
        "{name} is a weight of a module that is on the CPU, and it met a tensor on {other}",
        "call `.to(device)` on that module too, or keep all its inputs on the CPU",
    )
    TWO_GPUS = (
        "two-gpus",
        '{name} is on {device} where {other} was needed; a bare "cuda" means the current GPU',
        "take the device from a tensor that is already in place, as in `device=weight.device`, "
        "or call `torch.cuda.set_device` first; `DataParallel` needs its module on `device_ids[0]`",
    )
    DEVICE_MISMATCH = (
        "device-mismatch",
        "{name} is on {device} and met a tensor on {other}",
        "{detail}; if this step belongs on the CPU, call `.cpu()` on the other tensor instead",
    )

    # What only a GPU refuses.
    NUMPY_ON_GPU = (
        "numpy-on-gpu-tensor",
        "{name} is on {device}, and NumPy can only read the host's memory",
        "copy it to the host first: `x.detach().cpu().numpy()`, or pass `x.cpu()` to the "
        "function that converts it",
    )
    WRONG_GENERATOR = (
        "wrong-generator",
        "a generator serves only its own kind of device",
        "make it with `torch.Generator(device=device)`, or draw on the generator's device and "
        "move the result",
    )
    MUST_BE_ON_CPU = (
        "must-be-on-cpu",
        "{name} is on {device}, but this call takes that argument only from the CPU",
        "leave it on the CPU, or pass `x.cpu()`",
    )
    PINNING_GPU_TENSOR = (
        "pinning-gpu-tensor",
        "{name} is already on {device}; only the host's memory can be pinned",
        "drop `pin_memory=True`, or keep the data on the CPU and move each batch",
    )
    GRADIENT_DEVICE = (
        "gradient-on-wrong-device",
        "{name} is a gradient on {device}, for a tensor on {other}",
        "move the gradient to that tensor's device, as in `grad.to(x.device)`",
    )
    MOVED_LEAF = (
        "moved-after-requires-grad",
        "{name} is a copy of a tensor that already required gradients, so they go to the "
        "original; on a CPU, `.to()` makes no copy",
        "make it on the device, as in `torch.zeros(1, device=device, requires_grad=True)`, or "
        "move it before `requires_grad_()` or `nn.Parameter(...)`",
    )
    LEGACY_CONSTRUCTOR = (
        "legacy-constructor",
        "constructors such as `torch.Tensor` and `torch.FloatTensor` are tied to one kind of "
        "device",
        "use `torch.as_tensor(data, dtype=torch.float32, device=device)`",
    )
    CUDA_AFTER_FORK = (
        "cuda-after-fork",
        "this process was forked from one that had already used CUDA; even "
        "`torch.cuda.is_available()` counts",
        'start it with `multiprocessing.get_context("spawn")`, or keep this process on the CPU',
    )
    NO_SUCH_GPU = (
        "no-such-gpu",
        "the program asked for a GPU that this run does not have",
        "choose from `torch.cuda.device_count()`, mind `CUDA_VISIBLE_DEVICES`, or simulate more "
        "GPUs with `--gpus N`",
    )
    NO_CUDA_KERNEL = (
        "no-cuda-kernel",
        "the CPU implements this operator for the type of {name}, and CUDA does not",
        "convert the operands with `.float()`, or do this step on the CPU",
    )
    NONDETERMINISTIC = (
        "no-deterministic-kernel",
        "deterministic algorithms were asked for, and CUDA has none for this operator",
        "pass `warn_only=True` to `torch.use_deterministic_algorithms`, or do this step on the CPU",
    )
    UNSAFE_AUTOCAST = (
        "unsafe-autocast",
        "CUDA's autocast refuses this loss, although the CPU's accepts it",
        "drop the sigmoid and use `binary_cross_entropy_with_logits` or `nn.BCEWithLogitsLoss`",
    )
    CUDNN_RNN = (
        "cudnn-rnn-limit",
        "on a GPU, recurrent layers run in cuDNN, which cannot differentiate in eval mode or twice",
        "call `.train()` on the layer before the forward pass, or run that pass under "
        "`torch.backends.cudnn.flags(enabled=False)`",
    )
    WAIT_DURING_CAPTURE = (
        "wait-during-graph-capture",
        "this line makes the host wait for the GPU, which a CUDA graph cannot record",
        "move reads such as `.item()`, and blocking copies, out of the captured region",
    )
    NOT_CAPTURABLE = (
        "not-capturable",
        "a CUDA graph cannot record this line as it stands",
        "run the same code once before the capture, on the same thread; use a side stream, pinned "
        "host memory and registered generators; and do the rest outside the captured region",
    )
    KEPT_AUTOGRAD_GRAPH = (
        "autograd-graph-kept-before-capture",
        "an autograd graph from before the capture is still alive, and ties the gradient of {name} "
        "to the default stream",
        "drop or detach earlier outputs and losses, or warm up on the capture's stream",
    )
    FREED_GRAPH_MEMORY = (
        "graph-uses-freed-memory",
        "a replay uses the addresses of its capture, and this tensor has been dropped or replaced",
        "keep that tensor, and change it in place with `copy_`; or capture again",
    )

    # Compiled and scripted code.
    FROZEN_BY_TRACING = (
        "device-frozen-by-tracing",
        "tracing recorded the device of {name} as the constant {device}, and this call is on "
        "{other}; even `device=x.device` is recorded as a constant",
        "trace with the model and the example on the device where it will run, register the "
        "tensor as a buffer, or use `torch.jit.script`",
    )
    MADE_IN_SCRIPT = (
        "cpu-tensor-in-script",
        "TorchScript made or holds {name} on the CPU, and it met a tensor on {other}",
        "inside the script, take the device from an input, as in `device=x.device`; register a "
        "constant as a buffer",
    )
    OVERWRITTEN_OUTPUT = (
        "compiled-output-overwritten",
        "{name} came from code compiled with CUDA graphs, whose memory the call at {detail} reused",
        "`.clone()` the output outside the compiled code before the next call, or compile in a "
        "mode without CUDA graphs",
    )

    # Silent on every device.
    PARAMETER_NOT_OPTIMIZED = (
        "parameter-not-optimized",
        "gradients are computed for {name}, but nothing applies them",
        "give it to an optimizer, or freeze it with `requires_grad_(False)`",
    )
    PARAMETER_REMADE = (
        "parameter-made-every-call",
        "each call starts from new random weights, so nothing is ever learned there",
        "build the layer once, in `__init__`",
    )
    STALE_PARAMETER = (
        "optimizer-holds-stale-parameter",
        "the layer was replaced or copied after the optimizer was made, or belongs elsewhere",
        "make the optimizer once the model is complete, or audit every model that it trains",
    )

    # About the run, not about a device.
    UNCAUGHT_EXCEPTION = (
        "uncaught-exception",
        "",
        "if plain `python` fails here too, the GPU has nothing to do with it; if not, look at what "
        "the program does only when CUDA is available",
    )
    OUT_OF_MEMORY = (
        "out-of-memory",
        "the GPU's memory ran out",
        "the memory table says what filled it. For activations: a smaller batch (`samedevice fit` "
        "finds one), autocast or checkpointing. For weights, gradients and optimizer state: half "
        "precision, fewer trained parameters or sharding",
    )
    OVER_CAPACITY = (
        "memory-over-capacity",
        "a real GPU of this size would have run out",
        "name your card with `--gpu`, or its size with `--gpu-memory`, to see whether it fits",
    )
    MEMORY_GROWS = (
        "memory-grows",
        "tensors from this line outlive their step; a loss or an output that is kept holds its "
        "whole graph",
        "keep `loss.item()` or `output.detach().cpu()` instead of the tensor, and evaluate under "
        "`torch.no_grad()`",
    )
    GRAPH_IN_INFERENCE = (
        "graph-in-inference",
        "autograd saves activations unless it is turned off, which `model.eval()` does not do",
        "run the model under `torch.inference_mode()` or `torch.no_grad()`",
    )
    VALUE_UNKNOWN = (
        "value-unknown",
        "without values, large tensors and all that is computed from them hold placeholders, so a "
        "real run may go another way and need other memory",
        "if this matters, check a smaller case with values",
    )
    CRASH = (
        "crash",
        "the interpreter died without raising an exception",
        "run the program under plain `python -X faulthandler` to see whether it dies there too",
    )
    NOT_SIMULATED = (
        "not-simulated",
        "this is a limit of the simulator, not a fault in the program",
        "check this part on a real GPU, with `samedevice check --real`",
    )
    UNKNOWN_MAGIC = (
        "unknown-magic",
        "the checker runs notebooks without IPython, and does not know this magic",
        "write this step in plain Python, or tag the cell `skip-execution`",
    )
    SIMULATOR_ERROR = (
        "simulator-error",
        "this is a failure of samedevice itself, not a fault in the program",
        "report it to samedevice with the traceback and your version of PyTorch; until it is "
        "mended, check on a real GPU",
    )
    GPU_UNUSED = (
        "gpu-unused",
        "this run proves nothing about the program on a GPU",
        "give the program the option that selects `cuda`, see that `CUDA_VISIBLE_DEVICES` does not "
        "hide the GPU, and let it run long enough to use it",
    )
    UNTESTED_TORCH = (
        "untested-torch",
        "the simulator's rules were recorded from other versions of PyTorch, and may differ",
        "confirm any surprising result on a real GPU",
    )

    def __init__(self, kind: str, explanation: str, remedy: str) -> None:
        self.kind = kind
        self.explanation = explanation
        self.remedy = remedy


def explain(
    cause: Cause,
    message: str,
    *,
    tensors: Sequence[TensorFacts] = (),
    stack: Sequence[Location] = (),
    exception: str | None = None,
    detail: object = "",
    subject: str = "",
) -> Finding:
    """Fill in a cause's texts. They speak of the first tensor, unless given another `subject`."""
    stray = tensors[0] if tensors else TensorFacts("another device", (), "")
    words = {
        "name": f"`{subject or stray.name}`" if subject or stray.name else "the first tensor",
        "device": stray.device,
        "other": next((t.device for t in tensors if t.device != stray.device), "the GPU"),
        "detail": detail,
    }
    return Finding(
        kind=cause.kind,
        message=message,
        help=cause.remedy.format_map(words),
        cause=cause.explanation.format_map(words),
        at=blamed(stack),
        tensors=tuple(tensors),
        exception=exception,
        stack=tuple(stack),
    )
