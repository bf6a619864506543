"""Every call into torch that is not part of its public API, so a new torch can break only here.

`tests/unit/test_torch_private.py` checks what zeroimpl assumes of these calls.

    tensors.py          storages, version counters, subclasses and pytrees
    autograd.py         the running backward, saved-tensor hooks, dispatch modes and `torch.func`
    interception.py     tensors without memory, and the operators on them
    modules.py          the tables and hooks of modules and optimizers
    compiler.py         `torch.compile`
    profiler.py         torch's profiler
    process_groups.py   process groups and bare back ends
"""

# ruff: noqa: F401

from zeroimpl.torch_private.autograd import (
    PackHook,
    UnpackHook,
    after_backward,
    cast_source,
    count_gradient_hooks,
    function_nodes,
    in_backward,
    in_function_forward,
    in_plain_backward,
    is_checkpoint_hook,
    is_function_node,
    next_node_number,
    operators_are_intercepted,
    output_numel,
    outside_transforms,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    reaches_all_leaves,
    saved_tensor_hooks_are_allowed,
    top_saved_tensor_hooks,
    without_tensor_hooks,
    yielding_saved_tensor_hooks,
)
from zeroimpl.torch_private.compiler import (
    break_graph,
    break_graph_at,
    editing_joint_graphs,
    frame_compiler,
    guard_class,
    is_compiled,
    recheck_parameters,
    recompute_in_backward,
    records_cuda_graphs,
    save_through_hooks,
    skip_frames,
    tracing_backend,
    uncompiled,
    uncompiled_itself,
    unwrapped,
)
from zeroimpl.torch_private.interception import (
    intercept_operators,
    intercept_torchscript,
    is_intercepted,
    not_intercepted,
    tensor_without_memory,
)
from zeroimpl.torch_private.modules import (
    children,
    count_module_hooks,
    first_forward_hook,
    forward_hooks,
    forward_pre_hooks,
    hook_before_loading,
    member_tables,
    note_step,
    saved_buffers,
    step_hooks,
    with_parameters,
    without_step_hooks,
)
from zeroimpl.torch_private.process_groups import (
    COLLECTIVE_METHODS,
    backend_all_gather,
    backend_all_reduce,
    backend_reduce_scatter,
    backend_timeouts,
    count_collectives,
    gloo_options,
    group_store,
    plugin_backend,
    set_backend_timeout,
)
from zeroimpl.torch_private.profiler import hidden_from_profiler, is_profiling, profiler_range
from zeroimpl.torch_private.tensors import (
    NO_OVERRIDE,
    lazily_shared_address,
    lazy_clone,
    storage_address,
    storage_users,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
    version,
    view_base,
    without_overrides,
    wrapper_like,
    wrapper_of,
)
