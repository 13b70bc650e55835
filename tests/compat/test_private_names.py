"""Each private name of torch is listed and has a contract, and only its feature needs it."""

import ast
import enum
import gc
import importlib
import os
import pkgutil
import re
import sys
from pathlib import Path
from types import FunctionType

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backendmap as bm
from backendmap._compat import features
from tests.support.processes import ROOT, python

SOURCES = {
    file.stem: ast.parse(file.read_text())
    for file in sorted((ROOT / "backendmap/_compat").glob("*.py"))
    if file.stem not in ("bytecode", "closures", "features", "malloc", "pickles", "versions")
}
PYTHONS_OWN = {"_current_frames", "_getframe", "_register_atexit"}
# No feature stops without these.
OPTIONAL = {
    # It has a public twin.
    "_disable_dynamo",
    # Without them, an optimizer's `foreach` and `fused` forms are left to DTensor's own rules.
    *("_custom_op_handlers", "_foreach_", "_fused_", "_op_dispatcher"),
    # FSDP2 reads each in some versions only.
    *("_orig_dtype", "_reduce_scatter_param_indices"),
    # Without them, the number of a micro-batch's targets is not checked.
    *("_saved_other", "_saved_reduction", "_saved_total_weight"),
    # Only older versions of a pipeline's stage have it.
    "_get_init_p2p_neighbors_ops",
    # These only tell a class or a frame that is there.
    *("_aot_autograd", "_checkpoint", "_checkpoint_wrapped_module", "_inductor", "_orig_mod"),
    *("_contextlib", "_shard"),
}
NAMES = [
    (feature, owner, name)
    for feature, owners in features.NEEDS.items()
    for owner, names in owners.items()
    for name in names.split()
]


def words(tree):
    """Return the attributes, imports and dotted paths that code names."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.alias | ast.ImportFrom | ast.keyword):
            found += [str(vars(node).get(key)) for key in ("attr", "name", "module", "arg")]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            found.append(str(node.value))
    return set(re.findall(r"\w+", " ".join(found)))


def definitions(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
            yield from definitions(node.body if isinstance(node, ast.ClassDef) else ())
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in getattr(node, "targets", None) or [node.target]:
                names = (each.id for each in ast.walk(target) if isinstance(each, ast.Name))
                yield from (
                    ast.literal_eval(node.value) if "__all__" in ast.unparse(target) else names
                )


def test_this_torch_has_all_that_each_feature_needs():
    for feature in features.NEEDS:
        features.require(feature)


def test_each_private_name_is_listed_under_a_feature():
    from backendmap._compat.fsdp_group import FSDPParamGroup, ObservedGroup

    own_methods = {name for name in vars(ObservedGroup) if not hasattr(FSDPParamGroup, name)}
    used = set(vars(ObservedGroup)).union(*map(words, SOURCES.values())) - own_methods
    private = {word for word in used if re.match("_(?!compat$)[a-zA-Z]", word)} - PYTHONS_OWN
    assert private - set(re.findall(r"\w+", str(features.NEEDS))) == OPTIONAL


def test_a_contract_uses_each_function_that_wraps_one():
    contracts = ast.parse(Path(__file__).with_name("test_contracts.py").read_text())
    used = words(contracts) | set(definitions(contracts.body))
    public = {
        name for tree in SOURCES.values() for name in definitions(tree.body) if name[0] != "_"
    }
    assert public - used == {"FSDPParamGroup", "ShardedState", "TrainingState"} & public


def remove(owner, name):
    """Take a name out of torch: delete it, or rename it in the code that sets it."""
    holder = pkgutil.resolve_name(owner.removesuffix("()"))
    if isinstance(holder, type(torch.ops.aten)):  # It would look the operator up again.
        vars(holder)["name"] = "removed"
    for each in name.split("|"):
        for value in vars(holder).values() if owner.endswith("()") else ():
            while isinstance(value, FunctionType):
                names = tuple(n + "_" * (n == each) for n in value.__code__.co_names)
                value.__code__ = value.__code__.replace(co_names=names)
                value = getattr(value, "__wrapped__", None)
        if isinstance(holder, enum.EnumMeta):
            del holder._member_map_[each]
        for base in (*getattr(holder, "__mro__", [holder]), *type(holder).__mro__):
            # Past the proxy, because a class of C++ or an enum refuses delattr.
            attributes = getattr(base, "__dict__", {})
            (attributes if type(attributes) is dict else gc.get_referents(attributes)[0]).pop(
                each, 0
            )
    sys._clear_type_cache()


def import_anew():
    """Import each module of the package that needs no other framework, as if for the first time."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "backendmap"]:
        del sys.modules[name]
    absent = (name for name in ("lightning", "trl") if not importlib.util.find_spec(name))
    skipped = {"bmt", "testing", "__main__.py", *absent}
    for file in sorted((ROOT / "backendmap").rglob("*.py")):
        if not skipped & set(file.parts):
            path = ".".join(file.relative_to(ROOT).with_suffix("").parts)
            importlib.import_module(path.removesuffix(".__init__"))


def refusal(feature, name):
    version = re.escape(torch.__version__)
    message = rf"torch {version} has no torch\S+{name}, which backendmap needs for {feature}\. "
    return pytest.raises(NotImplementedError, match=rf"{message}Install a release of torch from 2")


def in_another_process(function):
    python(f"import {__name__} as tests; tests.{function.__name__}()", path=[ROOT], fork=True)


def _import_without_any():
    import_anew()  # Also the libraries, which may need the names.
    for feature in features.NEEDS:
        features.require(feature)
    del torch._disable_dynamo
    for _, owner, name in reversed(NAMES):
        remove(owner, name)
    import_anew()
    from backendmap._compat import attention, autograd, c10d, dispatch, graph, pytree
    from backendmap._compat import nn as modules
    from backendmap._compat.features import _has

    left = [(owner, name) for _, owner, name in NAMES if _has(owner, name)]
    assert not left, left
    for function, feature, name in [
        (attention.flash_cpu, "fused attention under context parallelism", "_for_cpu"),
        (autograd.in_backward, features.SHARDING, "_current_graph_task_id"),
        (c10d.ddp_parameters, "models under DistributedDataParallel", "_module_parameters"),
        (dispatch.no_torch_function, features.SHARDING, "DisableTorchFunction"),
        (type("Mode", (dispatch.TorchDispatchMode,), {}), features.SHARDING, "DispatchMode"),
        (graph.current_node, features.CONTEXT_PARALLEL, "_current_autograd_node"),
        (modules.own_state_dict, "checkpoints", "_save_to_state_dict"),
        (pytree.tree_map, features.SHARDING, "tree_map"),
    ]:
        with refusal(feature, name):
            function()
    os._exit(0)  # torch's own handlers need what is gone.


def test_without_any_of_them_each_module_imports_and_a_call_says_what_is_missing():
    in_another_process(_import_without_any)


def _parallelize_without(feature, owner, name, refused, kept):
    from backendmap.parallel import parallelize

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))

    remove(owner, name)
    x, untouched = torch.ones(2, 8, 4), build()
    if refused:
        with refusal(feature, name):
            parallelize(untouched, **refused)
        assert_close(untouched.state_dict(), build().state_dict())
    model, plain = parallelize(untouched, **kept), build()
    for each in model, plain:
        each(x).sum().backward()
        bm.optimizer(each, torch.optim.SGD, lr=0.1).step()
    assert_close(model(x), plain(x))
    if not refused:
        with pytest.raises(Exception, match=f"{name}, which backendmap needs for {feature}"):
            torch.compile(model, backend="eager")(x)


@pytest.mark.parametrize(
    ("name", "refused", "kept"),
    [
        ("_will_engine_execute_node", {"cp": 2}, {"tp": 2}),
        ("_init_mp_dtypes", {"dp": 2}, {"tp": 2}),
        pytest.param("_pop_torch_function_stack", {"tp": 2}, {"dp": 2}, marks=pytest.mark.thorough),
        pytest.param("register_effect", None, {"tp": 2}, marks=pytest.mark.thorough),
    ],
)
def test_without_one_its_feature_is_refused_at_once_and_another_trains(name, refused, kept):
    (entry,) = (entry for entry in NAMES if entry[2] == name)
    bm.launch(_parallelize_without, 2, device="cpu", args=(*entry, refused, kept))
