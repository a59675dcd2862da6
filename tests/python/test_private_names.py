"""Other libraries' private names that nybble uses are listed in one place for each, and still exist."""

import ast
import inspect
import runpy
from pathlib import Path

import pytest
import torch

import nybble
from nybble._core import torch_internals
from support import tiny_llama

PACKAGE = Path(__file__).parents[2] / "python/nybble"
SOURCES = {path: list(ast.walk(ast.parse(path.read_text()))) for path in PACKAGE.rglob("*.py")}
LISTS = ("torch_internals.py", "_internals.py", "_migration.py")  # Files that are tables of private names.


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_members_used():
    """Attributes, overrides, and strings such as `getattr` takes."""
    field = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.Constant: "value"}
    names = (
        getattr(node, field[type(node)])
        for path, nodes in SOURCES.items()
        for node in nodes
        if type(node) in field and path.name not in LISTS
    )
    return {name for name in names if isinstance(name, str) and name.isidentifier() and is_private(name)}


def names_defined():
    """Whatever nybble itself binds: modules, classes, functions, variables and attributes."""
    names = {path.stem for path in SOURCES} | {"_native"}
    for node in (node for nodes in SOURCES.values() for node in nodes):
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(_, name, ast.Store()) | ast.Subscript(_, ast.Constant(name), ast.Store()):
                names.add(name)
            case ast.JoinedStr(pieces):  # The end of a longer name, as in f"{name}_bias".
                names.update(piece.value for piece in pieces if isinstance(piece, ast.Constant))
    return names


def private_paths(nodes, library):
    """Such as `torch._C.x`, however its first part was imported."""
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for alias in node.names:
                path = alias.name if isinstance(node, ast.Import) else f"{node.module}.{alias.name}"
                if path.split(".")[0] == library:
                    imported[alias.asname or alias.name] = path
    attributes = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))
    paths = [*imported.values(), *(path for path in attributes if path.split(".")[0] in imported)]
    return {path for path in paths if any(map(is_private, path.split(".")))}


def test_only_one_file_reaches_into_torch():
    def beyond_module_members(nodes):
        paths = private_paths(nodes, "torch")
        return {path for path in paths if path.split(".")[-1] not in torch_internals.MODULE_MEMBERS}

    users = [path.name for path, nodes in SOURCES.items() if beyond_module_members(nodes)]
    assert users == ["torch_internals.py"]


def test_the_members_of_torchs_classes_are_listed():
    theirs = {*dir(torch.nn.Linear(1, 1)), *dir(torch.nn.Parameter())}
    assert private_members_used() & theirs <= set(torch_internals.MODULE_MEMBERS) <= theirs


def test_the_members_of_pefts_classes_are_listed():
    peft = pytest.importorskip("peft")
    from nybble.integrations.peft import PRIVATE_MEMBERS

    model = peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(1, 1)), peft.LoraConfig(target_modules=["0"])
    )
    objects = [*model.modules(), *PRIVATE_MEMBERS, model.active_peft_config, peft.utils.ModulesToSaveWrapper]
    theirs = {name for each in objects for name in dir(each)} - set(dir(torch.nn.Module()))
    assert private_members_used() & theirs == {name for names in PRIVATE_MEMBERS.values() for name in names}
    assert all(hasattr(owner, name) for owner, names in PRIVATE_MEMBERS.items() for name in names)
    assert not any(private_paths(nodes, "peft") for nodes in SOURCES.values())


def test_the_members_of_transformers_classes_are_listed(tmp_path):
    transformers = pytest.importorskip("transformers")
    hooks = pytest.importorskip("accelerate.hooks")
    from nybble.integrations.transformers import _internals as internals

    tiny_llama().save_pretrained(tmp_path)
    model = nybble.from_pretrained(tmp_path, quantization_config=nybble.NybbleConfig())
    owners = {
        internals.MODEL_MEMBERS: model,
        internals.CONFIG_MEMBERS: model.config,
        internals.PARAMETER_MEMBERS: model.lm_head.weight,
        internals.AUTO_CLASS_MEMBERS: transformers.AutoModel,
        internals.QUANTIZER_MEMBERS: transformers.quantizers.HfQuantizer,
        internals.HOOKED_MODULE_MEMBERS: hooks.add_hook_to_module(torch.nn.Identity(), hooks.ModelHook()),
    }
    for names, owner in owners.items():
        assert [name for name in names if not hasattr(owner, name)] == []
    theirs = {name for owner in owners.values() for name in dir(owner)}
    theirs -= {*dir(torch.nn.Linear(1, 1)), *dir(torch.nn.Parameter())}
    theirs.remove("_dequantize")  # Only diffusers' quantizer overrides it.
    assert private_members_used() & theirs == {name for names in owners for name in names}
    assert not any(private_paths(nodes, "transformers") for nodes in SOURCES.values())

    experts = inspect.getsource(transformers.integrations.moe)
    has_norm = "has_post_expert_norm" in experts  # Older releases lack that step.
    assert all(f"self.{name}(" in experts for name in internals.EXPERTS_MEMBERS[: 1 + has_norm])
    adapters = inspect.getsource(transformers.integrations.peft)
    assert all(f'"{name}"' in adapters for name in internals.ADAPTER_OPTIONS)


def diffusers_lists():
    """Without importing the package, which needs diffusers."""
    names = runpy.run_path(str(PACKAGE / "integrations/diffusers/_internals.py"))
    return {key: value for key, value in names.items() if key.isupper()}


def test_the_members_of_diffusers_classes_exist():
    diffusers = pytest.importorskip("diffusers")
    from diffusers.hooks import group_offloading
    from diffusers.loaders import single_file_model

    owners = {
        "MODEL_MEMBERS": diffusers.FluxTransformer2DModel(
            num_layers=0, num_single_layers=0, attention_head_dim=2
        ),
        "QUANTIZER_MEMBERS": diffusers.quantizers.DiffusersQuantizer,
        "GROUP_OFFLOADING_MEMBERS": group_offloading,
        "SINGLE_FILE_MEMBERS": single_file_model,
        "FLUX_LORA_MEMBERS": diffusers.FluxPipeline,
    }
    for key, names in diffusers_lists().items():
        assert [name for name in names if not hasattr(owners[key], name)] == []
    assert not any(private_paths(nodes, "diffusers") for nodes in SOURCES.values())


def test_every_private_name_is_nybbles_own_or_is_listed():
    internals = pytest.importorskip("nybble.integrations.transformers._internals")
    lists = [names for key, names in vars(internals).items() if key.isupper()]
    lists += diffusers_lists().values()
    listed = {name for names in (*lists, torch_internals.MODULE_MEMBERS) for name in names}
    listed.add("_prepare_weights")  # vLLM's. Its table needs vLLM, so tests/vllm checks that.
    listed.add("_current_frames")  # Of `sys`, which documents it.
    assert private_members_used() - names_defined() - listed == set()


def test_torch_still_reports_its_modes():
    from torch.fx.experimental.proxy_tensor import make_fx

    def modes():
        return (
            torch_internals.is_in_forward_mode(),
            torch_internals.is_any_autocast_enabled(),
            torch_internals.is_recording_graph(),
            torch_internals.count_dispatch_modes() > 0,
        )

    seen = [modes()]
    with torch.autograd.forward_ad.dual_level():
        seen.append(modes())
    with torch.autocast("cpu"):
        seen.append(modes())

    def traced():
        seen.append(modes())
        with torch_internals.without_dispatch_modes():
            seen.append(modes())

    make_fx(traced)()
    assert seen == [(0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 1), (0, 0, 0, 0)]


def test_the_raw_stream_is_the_current_one(cuda):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_internals.current_raw_stream(stream.device_index) == stream.cuda_stream


def test_every_kind_of_hook_is_carried():
    old, new, seen = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), []
    handle = old.register_forward_hook(lambda module, *_: seen.append(module))
    old.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    torch_internals.carry_hooks(old, new)
    assert all(value is vars(new)[name] for name, value in vars(old).items() if "hook" in name)
    new(torch.ones(1))
    new.load_state_dict(old.state_dict())
    handle.remove()
    new(torch.ones(1))
    assert seen == [new, new]
