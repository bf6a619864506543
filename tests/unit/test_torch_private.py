"""What zeroimpl assumes of torch's private calls. A new torch breaks these first."""

import warnings
from collections import OrderedDict, namedtuple
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from zeroimpl import torch_private as private


def test_a_backward_knows_that_a_functions_forward_has_started_it():
    seen, weight = [], torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: seen.append(private.in_function_forward()))

    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Inner.backward(ctx, x)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                (2 * weight).backward()
            return grad

    Inner.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [True, False]


def test_profiler_range():
    with torch.profiler.profile() as profiler, private.profiler_range("a range"):
        torch.ones(2)
    assert "a range" in {event.name for event in profiler.events()}


def test_pytrees_walk_nested_containers_and_rebuild_them():
    Pair = namedtuple("Pair", "first second")
    a, b, c = (torch.tensor(float(value)) for value in range(3))
    tree = {"x": [a, Pair(b, None)], "y": OrderedDict(z=(c, "text"))}
    leaves, structure = private.tree_flatten(tree)
    assert leaves == private.tree_leaves(tree) == [a, b, None, c, "text"]
    assert private.tree_unflatten(leaves, structure) == tree
    mapped = private.tree_map(lambda leaf: leaf + 1 if torch.is_tensor(leaf) else leaf, tree)
    assert mapped == {"x": [1, (2, None)], "y": {"z": (3, "text")}}
    assert (type(mapped["x"][1]), type(mapped["y"])) == (Pair, OrderedDict)
    assert private.tree_leaves(opaque := SimpleNamespace(hidden=a)) == [opaque]


def test_first_forward_hook():
    module, own, shared = torch.nn.Tanh(), lambda *_: None, lambda *_: None
    assert private.first_forward_hook(module) is None
    module.register_forward_hook(own)
    module.register_forward_hook(print)
    assert private.first_forward_hook(module) is own
    with torch.nn.modules.module.register_module_forward_hook(shared):
        assert private.first_forward_hook(module) is shared


def test_storage_address():
    tensor = torch.ones(4)
    addresses = map(private.storage_address, (tensor, tensor[1:].data, tensor.clone()))
    assert [address == private.storage_address(tensor) for address in addresses] == [1, 1, 0]
    with pytest.raises(RuntimeError):
        private.storage_address(tensor.to_sparse())


def test_operators_are_intercepted():
    seen = []
    torch.func.grad(lambda x: seen.append(private.operators_are_intercepted()) or x)(torch.ones(()))
    with torch.autograd.forward_ad.dual_level():
        seen.append(private.operators_are_intercepted())
    with torch.device("cpu"):
        seen.append(private.operators_are_intercepted())
    assert [*seen, private.operators_are_intercepted()] == [True, True, True, False]


def test_storage_users():
    tensor = torch.ones(3)
    storage = tensor.untyped_storage()
    assert private.storage_users(storage) == 2
    alias = tensor.data
    assert private.storage_users(storage) == 3
    del alias
    assert private.storage_users(storage) == 2


def test_version_and_view_base():
    tensor = torch.ones(3)
    tensor[1:].zero_()
    tensor.data.zero_()
    assert private.version(tensor) == 1
    assert private.view_base(tensor[1:][1:]) is private.view_base(tensor) is tensor


def test_without_overrides():
    class Mute(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return "overridden"

    tensor = torch.ones(3).as_subclass(Mute)
    assert tensor.dim() == "overridden"
    with private.without_overrides():
        assert tensor.dim() == 1


def test_hidden_from_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        with private.hidden_from_profiler():
            torch.ones(3)
        torch.zeros(3)
        assert private.is_profiling()
    names = {event.name for event in trace.events()}
    assert "aten::zeros" in names and "aten::ones" not in names
    assert not private.is_profiling()


def test_in_and_after_backward():
    events, x = [private.in_backward()], torch.ones((), requires_grad=True)
    y = x * 2
    y.register_hook(lambda _: private.after_backward(lambda: events.append("after")))
    x.register_hook(lambda _: events.append(private.in_backward()))
    y.backward()
    assert events == [False, True, "after"]


def test_saved_tensor_hooks():
    x, packed = torch.ones(2, requires_grad=True), []
    hooks = packed.append, lambda _: x
    assert private.top_saved_tensor_hooks() is None
    private.push_saved_tensor_hooks(*hooks)
    assert private.top_saved_tensor_hooks() == hooks
    x.sin()
    private.pop_saved_tensor_hooks()
    assert (len(packed), private.top_saved_tensor_hooks()) == (1, None)
    assert not private.is_checkpoint_hook(hooks[0])


def test_hooks_that_yield_to_torch_func():
    hooks = (lambda tensor: tensor), (lambda packed: packed)
    before = dict(vars(torch._C._autograd))

    def loss(x):
        assert not private.saved_tensor_hooks_are_allowed()
        return torch.func.grad(torch.sin)(x)

    with private.yielding_saved_tensor_hooks(*hooks):
        assert torch.func.grad(loss)(torch.tensor(1.0)) == -torch.tensor(1.0).sin()
        assert private.top_saved_tensor_hooks() == hooks
        with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="hooks"):
            torch.func.grad(torch.sin)(torch.tensor(1.0))
        assert private.top_saved_tensor_hooks() == hooks
    assert private.top_saved_tensor_hooks() is None and vars(torch._C._autograd) == before


def test_a_tensor_without_memory():
    tensor = private.tensor_without_memory(
        (2**20, 2**20), (1, 2**20), torch.half, torch.device("cpu"), "no memory"
    )
    assert private.is_intercepted(tensor) and not private.is_intercepted(torch.ones(1))
    assert (type(tensor), tensor.stride(), tensor.dtype) == (torch.Tensor, (1, 2**20), torch.half)
    with pytest.raises(RuntimeError, match=r"no memory|Cannot access data pointer"):
        tensor.data_ptr()
    with private.not_intercepted():
        assert tensor.new_ones(1) == 1


def test_outside_transforms():
    buffer = torch.zeros(1)

    def count(x):
        with private.outside_transforms():
            buffer.add_(1)
        return x

    torch.func.grad(count)(torch.tensor(1.0))
    with torch._subclasses.FakeTensorMode():
        count(None)
    assert buffer == 2


def test_both_hooks_of_a_checkpoint_are_recognised():
    seen = []

    def region(x):
        seen.append(private.is_checkpoint_hook(private.top_saved_tensor_hooks()[0]))
        return x.sin()

    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert seen == [True, True]


def test_cast_source():
    leaf = torch.ones(2, requires_grad=True)
    assert private.cast_source(leaf.bfloat16()) is leaf
    assert private.cast_source((leaf * 2).bfloat16()) is private.cast_source(leaf * 2) is None
    edited = leaf.bfloat16()
    with torch.no_grad():
        edited.zero_()
    assert private.cast_source(edited) is None


def test_optimizer_hooks_and_note_step():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    private.note_step(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    optimizer.register_step_post_hook(hook := lambda *_: 1 / 0)
    with private.without_step_hooks(optimizer):
        optimizer.step()
    assert private.step_hooks(optimizer) == [[], [hook]]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_in_plain_backward_and_count_gradient_hooks():
    x, seen = torch.ones(1, requires_grad=True), []
    assert private.count_gradient_hooks(x) == 0
    x.register_hook(lambda _: None)
    x.register_post_accumulate_grad_hook(lambda _: None)
    assert private.count_gradient_hooks(x) == 2
    y = x.sin()
    y.grad_fn.register_prehook(lambda _: seen.append(private.in_plain_backward()))
    y.backward(retain_graph=True)
    y.backward(inputs=[x], retain_graph=True)
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward(create_graph=True)
    assert seen == [True, False, False, False]


def test_set_backend_timeout():
    options = dist.ProcessGroupGloo._Options()
    assert options._timeout != timedelta(seconds=7)
    private.set_backend_timeout(options, timedelta(seconds=7))
    assert options._timeout == timedelta(seconds=7)


@pytest.mark.parametrize("name", ["backend_all_gather", "backend_reduce_scatter"])
def test_collectives_of_a_bare_backend(name):
    output = torch.zeros(3)
    gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    getattr(private, name)(gloo, output, torch.arange(3.0)).wait()
    assert output.tolist() == [0, 1, 2]


def test_gloo_options():
    device = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    options = private.gloo_options([device], timedelta(seconds=7))
    gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
    assert gloo.options._timeout == timedelta(seconds=7) and len(gloo.options._devices) == 1


@pytest.mark.parametrize("extended", [False, True])
def test_plugin_backend(extended):
    name, store, timeout = f"echo{extended}", dist.HashStore(), timedelta(seconds=7)
    dist.Backend.register_backend(name, lambda *given: given, extended, devices=["cpu"])
    given = private.plugin_backend(name.lower(), "label", store, 1, [4, 6], timeout)
    if extended:
        assert (given[0].group_id, given[0].global_ranks_in_group) == ("label", [4, 6])
        given = given[0].store, given[0].group_rank, given[0].group_size, given[0].timeout
    assert given == (store, 1, 2, timeout)


def test_what_dynamo_compiles_and_what_it_tells():
    graphs, seen = [], []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.find_nodes(op="placeholder")])
        return graph

    def callee(a):
        return a.sin()

    def shallow(x):
        seen.append(private.frame_compiler() is not None)
        return callee(x.cos())

    def unseen(b):
        return b.sin()

    def deep(x):
        seen.append(private.frame_compiler() is not None)
        return unseen(x.cos())

    for function in (shallow, deep):
        private.skip_frames(function, callees=function is deep)
        private.break_graph_at(function, "for a reason")
    torch.compile(lambda x: deep(shallow(x)), backend=backend)(torch.ones(2))
    assert (graphs, seen, private.frame_compiler()) == ([["L_a_"]], [True, False], None)
    with pytest.raises(Exception, match="for a reason"):
        torch.compile(lambda x: deep(x), backend=backend, fullgraph=True)(torch.ones(2))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, False), ({"mode": "reduce-overhead"}, True), ({"backend": "cudagraphs"}, True)],
)
def test_dynamo_asks_each_input_for_its_gradient(options, expected):
    class Weight(torch.nn.Parameter):
        @property
        def grad(self):
            records = private.records_cuda_graphs(private.tracing_backend())
            private.break_graph(f"records: {records}", "a remedy")

    assert private.tracing_backend() is None
    with pytest.raises(Exception, match=rf"records: {expected}(.|\n)*a remedy"):
        torch.compile(lambda w: w + 1, fullgraph=True, **options)(Weight(torch.ones(2)))


def test_compiled_modules():
    plain, in_place, by_forward = (torch.nn.Tanh() for _ in range(3))
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    wrapper = torch.compile(plain, backend="eager")
    assert all(map(private.is_compiled, (in_place, by_forward, wrapper)))
    assert not private.is_compiled(plain)
    assert private.unwrapped(wrapper) is private.unwrapped(plain) is plain


def test_children_and_hooks_of_a_module():
    parent = torch.nn.Sequential(torch.nn.Tanh())
    table = private.children(parent)
    parent[0] = other = torch.nn.ReLU()
    parent.register_forward_pre_hook(print)
    assert (table, private.forward_pre_hooks(parent)) == ({"0": other}, [print])


def test_editing_what_a_joint_graph_saves():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    def edit(graph, inputs):
        assert [node.meta["val"].shape for node in inputs] == [v.shape for v in inputs.values()]
        assert {id(value) for value in inputs.values()} == {id(x), id(weight), id(factor)}
        for node in graph.nodes:
            private.save_through_hooks(node)
            if node.op == "call_function" and "mm" not in node.name and node.all_input_nodes:
                private.recompute_in_backward(node)

    def function(x, weight, factor):
        return Scale.apply(x @ weight.bfloat16(), factor)

    saved, x = [], torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    weight, factor = torch.nn.Parameter(torch.ones(3, 4), False), torch.ones(4).bfloat16()
    with (
        private.editing_joint_graphs(edit),
        torch.autograd.graph.saved_tensors_hooks(saved.append, id),
    ):
        torch.compile(function, backend="aot_eager", fullgraph=True)(x, weight, factor)
        assert "edit" in torch.compiler.config.cache_key_tag
    assert sorted(map(id, saved)) == sorted(map(id, (weight, factor)))
    assert torch._functorch.config.joint_custom_pass is None
    assert "edit" not in torch.compiler.config.cache_key_tag


@pytest.mark.parametrize("guarded", [True, False])
def test_graph_notices_that_a_parameter_has_changed_its_class(guarded):
    class Weight(torch.nn.Parameter):
        @property
        def grad(self):
            if guarded and private.tracing_backend() is not None:
                private.guard_class(self)

    torch.compiler.reset()
    graphs, layer = [], torch.nn.Linear(2, 2)
    layer.weight.__class__ = Weight
    run = torch.compile(lambda x: layer(x), backend=lambda g, _: graphs.append(g) or g)
    for _ in range(3):
        run(torch.ones(2))
    layer.weight.__class__ = torch.nn.Parameter
    if not guarded:
        private.recheck_parameters(layer)
    run(torch.ones(2))
    assert len(graphs) == 2


def test_a_lazy_clone_shares_memory_until_it_is_written():
    clone = private.lazy_clone(original := torch.ones(3))
    assert private.lazily_shared_address(clone) == private.lazily_shared_address(original) > 0
    clone.add_(1)
    assert private.lazily_shared_address(clone) is None and original.tolist() == [1, 1, 1]
