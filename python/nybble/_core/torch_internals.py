"""Every private name of PyTorch that nybble uses. A test checks that they exist, and that no other is used.

A release of PyTorch may change any of them, so this is the file to read when one breaks nybble.
"""

import contextlib
import weakref
from collections import ChainMap, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.nn.modules import module as every_module

# Where a module keeps its hooks, and the options that they were registered with.
_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_is_full_backward_hook",
    "_load_state_dict_post_hooks",
    "_load_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
)

# Members of `torch.nn.Module`. Other files may override and use these, as no function can wrap an override.
MODULE_MEMBERS = (
    "_apply",
    "_load_from_state_dict",
    "_modules",
    "_parameters",
    "_save_to_state_dict",
    *_HOOKS,
)

COMPILED_STEP = "_orig_mod."  # In the names of whatever lies inside a module that `torch.compile` made.

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes

# A GPU's current stream, without the cost of making a Stream object. A CPU build has none.
current_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
# The same for Intel's GPUs: the address of a `sycl::queue`, which is in order.
current_raw_queue = getattr(torch._C, "_xpu_getCurrentRawStream", None)


def is_in_forward_mode() -> bool:
    """Whether forward-mode differentiation is under way, so that a tensor may carry a tangent."""
    return forward_ad._current_level >= 0


def may_run_again_with_gradients() -> bool:
    """True in an `autograd.Function`'s `forward`, which is where reentrant checkpointing first runs a layer.

    Only that and inference mode switch forward-mode derivatives off.
    """
    if torch.compiler.is_compiling():
        return False
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_recording_graph() -> bool:
    """Whether operations are being traced or exported, instead of only being run."""
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE))
    return is_jit_tracing() or any(mode is not None for mode in modes)


def has_fused_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> bool:
    """Whether attention would run as one kernel, with each head of `k` and `v` serving several of `q`."""
    try:
        return torch._fused_sdp_choice(q, k, v, mask, enable_gqa=True) > SDPBackend.MATH.value
    except RuntimeError:  # The program has turned the unfused form off too.
        return False


def all_reduce_sum(x: torch.Tensor, group: Any) -> torch.Tensor:
    """Unlike `torch.distributed.all_reduce`, this returns a new tensor, which torch.compile needs."""
    from torch.distributed import _functional_collectives as collectives  # Not every build has it.

    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


def global_hook_tables() -> list[Any]:
    """The hooks that run around a call of every module."""
    return [
        every_module._global_forward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_backward_pre_hooks,
        every_module._global_backward_hooks,
    ]


def hooks_around(module: torch.nn.Module) -> list[Any]:
    """The hooks that a call of `module` runs, or leaves for the backward pass."""
    own = [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]
    return [hook for table in own + global_hook_tables() if table for hook in table.values()]


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return "_compiled_call_impl" in module.__dict__


def is_only_forward(module: torch.nn.Module) -> bool:
    """Whether, hooks aside, a call of `module` is one of its class's `forward`."""
    return "forward" not in module.__dict__ and not is_compiled_in_place(module)


def can_skip(module: torch.nn.Module) -> bool:
    """Whether nobody would notice if the work of its class's `forward` were done without calling it."""
    return is_only_forward(module) and not hooks_around(module)


def carry_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Gives `new` the hooks of the module that it replaces. Their handles still remove them."""
    for name in _HOOKS:
        setattr(new, name, getattr(old, name))
    _rebind_load_hooks(new)


def add_outer_hooks(wrapper: torch.nn.Module, inner: torch.nn.Module) -> None:
    """Gives `inner` the hooks of a wrapper that it replaces, to run around its own."""
    for name in _HOOKS:
        outer, own = getattr(wrapper, name), getattr(inner, name)
        if isinstance(outer, dict) and outer and own:
            # A handle removes its hook from the table that it was made for, so both tables must stay. A chain
            # lists its last table first.
            setattr(inner, name, ChainMap(own, outer) if "_pre_" in name else ChainMap(outer, own))
        else:
            setattr(inner, name, outer or own)
    _rebind_load_hooks(inner)


def _rebind_load_hooks(module: torch.nn.Module) -> None:
    for hook in module._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):  # Only this kind of hook remembers its module.
            vars(hook)["module"] = weakref.ref(module)


@contextlib.contextmanager
def after_load_hooks(module: torch.nn.Module, *arguments: Any) -> Iterator[None]:
    """Runs the hooks that may edit a state dict before it is loaded, and keeps torch from repeating them."""
    hooks = module._load_state_dict_pre_hooks
    for hook in list(hooks.values()):
        hook(*arguments)
    module._load_state_dict_pre_hooks = OrderedDict()
    try:
        yield
    finally:
        module._load_state_dict_pre_hooks = hooks
