"""`torch.compile`. Nothing here imports `torch._dynamo`, which is slow, before the user has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

_frames = torch._C._dynamo.eval_frame
Function = TypeVar("Function", bound=Callable[..., Any])
_REASON = (
    "zeroimpl gathers weights and reduces gradients here, which cannot be part of a graph. "
    "Compile each block instead, or leave out fullgraph=True."
)

frame_compiler: Callable[[], object | None] = _frames.get_eval_frame_callback
"""Return what would compile a function that is called now, or None outside `torch.compile`."""


def skip_frames(function: Callable[..., Any], callees: bool) -> None:
    """Keep dynamo from compiling a function, and optionally its callees, at no cost per call."""
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(skip, skip if callees else default)
    _frames.set_code_exec_strategy(function.__code__, strategy)


def break_graph_at(function: Callable[..., Any], reason: str) -> None:
    """Make dynamo break the graph, instead of inlining, where compiled code calls `function`."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but it adds no wrapper and does not import dynamo."""
    break_graph_at(function, _REASON)
    skip_frames(function, callees=True)
    return function


def uncompiled_itself(function: Function) -> Function:
    """Like `uncompiled`, for a function that calls the user's code, which is still compiled."""
    break_graph_at(function, _REASON)
    skip_frames(function, callees=False)
    return function


def break_graph(reason: str, remedy: str) -> None:
    """End the graph that dynamo is tracing, from code that dynamo itself has called."""
    from torch._dynamo.exc import unimplemented

    unimplemented(gb_type="Sharded weight", context="", explanation=reason, hints=[remedy])


def _traced_graph() -> Any | None:
    """Return the `OutputGraph` that dynamo is building on this thread, if it is tracing."""
    if torch._guards.TracingContext.try_get() is None:
        return None
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return None if tracer is None else tracer.output


def tracing_backend() -> Any | None:
    """Return the backend for which dynamo is tracing on this thread, if it is."""
    return None if (traced := _traced_graph()) is None else traced.compiler_fn


def records_cuda_graphs(backend: Any) -> bool:
    """Tell whether a backend of `torch.compile` captures CUDA graphs."""
    settings: dict[str, Any] = getattr(backend, "get_compiler_config", dict)() or {}
    return backend._compiler_name == "cudagraphs" or bool(settings.get("triton.cudagraphs"))


def is_compiled(module: torch.nn.Module) -> bool:
    """Tell whether a module, or its `forward`, has been through `torch.compile`."""
    forward = getattr(module, "forward", None)  # a scripted container has none
    return module._compiled_call_impl is not None or hasattr(forward, "get_compiler_config")


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that `torch.compile` has wrapped in this one, or else this one."""
    return dict(module.named_children()).get("_orig_mod", module)


@contextmanager
def editing_joint_graphs(edit: Callable[[torch.fx.Graph, dict[Any, Any]], None]) -> Iterator[None]:
    """Inside the block, call `edit(graph, inputs)` on each joint graph before it is partitioned.

    A joint graph holds a compiled forward together with its backward. `inputs` maps its placeholder
    nodes to the real tensors.
    """
    import torch._functorch.config as functorch
    import torch.compiler.config as compiler

    def joint_pass(module: torch.fx.GraphModule, inputs: Any) -> torch.fx.GraphModule:
        if (traced := _traced_graph()) is not None:
            values = traced.example_inputs()
            origins = {n: n.meta.get("desc") for n in module.graph.find_nodes(op="placeholder")}
            plain = {n: o.idx for n, o in origins.items() if type(o).__name__ == "PlainAOTInput"}
            edit(module.graph, {node: values[index] for node, index in plain.items()})
        return module if previous is None else previous(module, inputs)

    previous, tag = functorch.joint_custom_pass, compiler.cache_key_tag
    functorch.joint_custom_pass = joint_pass
    compiler.cache_key_tag = f"{tag} {edit.__name__}"  # torch's cache key ignores this pass
    try:
        yield
    finally:
        functorch.joint_custom_pass, compiler.cache_key_tag = previous, tag


def recompute_in_backward(node: torch.fx.Node) -> None:
    """Keep a node of a joint graph from being saved, unless the user has said otherwise."""
    node.meta.setdefault("recompute", torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE)


def save_through_hooks(node: torch.fx.Node) -> None:
    """Make a node go through saved-tensor hooks, even if a function only stores it on `ctx`."""
    node.meta.pop("saved_tensor_with_no_vc_check", None)


def guard_class(tensor: Tensor) -> None:
    """Make the graph that is being traced check the class of this input before every run.

    Dynamo may skip its own guards on a parameter as long as the module holds the same object, which
    would miss a change of its class.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    def install(_: torch.fx.GraphModule) -> None:
        for source in (arg.source for arg in traced.graphargs if arg.example is tensor):
            install_guard(AttrSource(source, "__class__").make_guard(GuardBuilder.ID_MATCH))

    traced: Any = _traced_graph()
    traced.add_graph_finalizer(install)


def recheck_parameters(module: torch.nn.Module) -> None:
    """Make graphs that are already compiled check this module's parameters again."""
    if isinstance(module, torch.jit.ScriptModule):
        return  # dynamo does not trace into one
    for name, param in list(module._parameters.items()):
        if param is not None:
            module._parameters[name] = None
            module._parameters[name] = param
