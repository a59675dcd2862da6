"""The routes from a dense model to a quantized one, each checked against the dense model itself.

Every matrix holds only 0 and plus or minus one number, which each format stores exactly. So nybble
has no part in the reference, and a quantized model must have the very same weights.
"""

import json
import subprocess
import traceback
import warnings
import zlib

import torch
import transformers

import nybble
from sweep import tiny

FORMATS = ("nvfp4", "fp8", "nf4", "mxfp4", "mxfp8")
DTYPES = ("float32", "bfloat16")


class Refused(Exception):
    """nybble declined the model before it wrote anything."""


def formats_for(model_type):
    """One for each of DTYPES. They vary from type to type."""
    first = zlib.crc32(model_type.encode())
    return [FORMATS[(first + 2 * i) % len(FORMATS)] for i in range(len(DTYPES))]


@torch.no_grad()
def put_on_grid(model, format):
    torch.manual_seed(1)
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, value in model.named_parameters():
        if name.endswith("bias") and value.is_floating_point():
            value.normal_(0, 0.02)
        elif value.ndim in (2, 3) and value.is_floating_point() and id(value) not in tables:
            # Each matrix has its own size, so that a scale in the wrong place shows.
            usual = 2.0 ** -(max(value.shape[-2:]).bit_length() // 2 + 1)
            sizes = usual * 2.0 ** torch.randint(-1, 1, (*value.shape[:-2], 1, 1))
            # fp8's scale is the largest value over 448, which is 7 * 64.
            value.copy_(torch.randint_like(value, -1, 2) * sizes * (7 / 8 if format == "fp8" else 1))


def error(actual, expected):
    actual, expected = (each.nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for each in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-20))


def command(*arguments):
    done = subprocess.run(["nybble", *map(str, arguments), "--json"], capture_output=True, text=True)
    if done.returncode == 1 and "no layer to quantize" in done.stdout + done.stderr:
        raise Refused("it has no layer to quantize")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


class Case:
    """One model in one type and format. Each route raises unless it gives the dense model's results."""

    def __init__(self, model, inputs, dtype, format, folder):
        self.inputs, self.dtype, self.format, self.folder = inputs, getattr(torch, dtype), format, folder
        self.model_class = type(model)
        put_on_grid(model, format)
        model.save_pretrained(folder / "float32")
        self.load(folder / "float32").save_pretrained(folder / "dense")
        self.dense = self.load(folder / "dense")
        self.state = {name: value.clone() for name, value in self.dense.state_dict().items()}
        # transformers cannot load every model that it saves, and draws what it misses at random.
        for name, value in model.state_dict().items():
            assert torch.equal(self.state[name], value.to(self.state[name].dtype)), f"it loses {name}"
        self.expected = tiny.outputs(self.dense, inputs, self.dtype)
        # Sums in another order may differ by as much as rounding itself moves the dense model.
        rounding = error(self.expected, tiny.outputs(model, inputs, torch.float32))
        self.tolerance = 1e-3 if dtype == "float32" else max(0.03, 4 * rounding)
        self.packed = None  # The layers that the first route chose.
        self.notes = {}  # By output: what nybble said as it wrote it.

    def load(self, folder, **options):
        # Some types borrow another's class, which would take the config for its own.
        config = transformers.AutoConfig.from_pretrained(folder)
        return self.model_class.from_pretrained(folder, config=config, dtype=self.dtype, **options)

    def check_outputs(self, model, tolerance=0.0):
        actual = tiny.outputs(model, self.inputs, self.dtype)
        assert torch.equal(actual.isnan(), self.expected.isnan()), "outputs are NaN"
        found = error(actual, self.expected)
        assert found <= max(tolerance, self.tolerance), f"outputs differ by {found:.3g}"

    def check(self, model):
        packed, state = nybble.footprint(model).packed, model.state_dict()
        for name, expected in self.state.items():
            if (path := name.removesuffix(".weight")) in packed:
                actual = nybble.dequantize(model.get_submodule(path).weight, torch.float32)
                sides = [each for each in (actual, actual.mT) if each.shape == expected.shape]
                assert any(error(each, expected.float()) < 1e-6 for each in sides), f"{name} differs"
            else:
                assert state[name].dtype == expected.dtype, f"{name} is {state[name].dtype}"
                assert torch.equal(state[name], expected), f"{name} differs"
        assert model.num_parameters() == self.dense.num_parameters(), "num_parameters() differs"
        self.check_outputs(model)
        self.packed = self.packed or set(packed)
        assert self.packed == set(packed), f"only one route packs {sorted(self.packed ^ set(packed))[:4]}"

    def check_loaded(self, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".* is dequantized")
            self.check(nybble.from_pretrained(folder, dtype=self.dtype))

    def quantize_model(self):
        try:
            model = nybble.quantize_model(self.load(self.folder / "dense"), self.format)
        except ValueError as refusal:
            if "no dense layer" in str(refusal):
                raise Refused("it has no layer to quantize") from None
            raise
        self.check(model)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            model.save_pretrained(self.folder / "saved")
        self.notes["saved"] = [str(each.message) for each in told]
        self.check_loaded(self.folder / "saved")

    def command(self):
        report = command("quantize", self.folder / "dense", self.folder / "written", "--format", self.format)
        self.notes["written"] = report["notes"]
        self.check_loaded(self.folder / "written")

    def config(self):
        self.check(self.load(self.folder / "dense", quantization_config=nybble.NybbleConfig(self.format)))

    def plain_transformers(self):
        """Right, unless nybble said that it would not be."""
        said = {
            name: any("nybble.from_pretrained" in each for each in notes)
            for name, notes in self.notes.items()
        }
        assert len(set(said.values())) < 2, f"only one writer has a note: {self.notes}"
        if any(said.values()):
            return "noted"
        for name in said:
            model, info = self.load(self.folder / name, device_map="cpu", output_loading_info=True)
            assert not info["missing_keys"], f"{name} lacks {sorted(info['missing_keys'])[:3]}"
            for module in model.modules():
                # In evaluation mode, bitsandbytes swaps in a CPU kernel that takes few shapes.
                module.training |= type(module).__name__ == "Linear4bit"
            self.check_outputs(model, 0.03)  # It may decode to bfloat16, or round activations.
        return "right"

    def convert(self):
        for name in self.notes:
            command("convert", self.folder / name, self.folder / f"{name}-decoded", "--to", "bfloat16")
            model = self.load(self.folder / f"{name}-decoded")
            for key, actual in model.state_dict().items():
                expected = self.state[key]
                assert torch.equal(actual.bfloat16(), expected.bfloat16()), f"{key} differs in {name}"
            self.check_outputs(model, 0.03)


ROUTES = ("quantize_model", "command", "config", "plain_transformers", "convert")


def describe(failure):
    place = traceback.extract_tb(failure.__traceback__)[-1]
    return (
        f"{type(failure).__name__}: {failure}"[:400]
        + f" ({place.filename.rpartition('/')[2]}:{place.lineno})"
    )


def take_routes(case):
    """By route: "right", "noted", "refused: ..." or "FAILED: ..."."""
    results = {}
    for route in ROUTES:
        try:
            results[route] = getattr(case, route)() or "right"
        except Refused as refusal:
            results[route] = f"refused: {refusal}"
        except Exception as failure:
            results[route] = f"FAILED: {describe(failure)}"
    if results["command"].startswith("refused") != results["quantize_model"].startswith("refused"):
        results["command"] = f"FAILED: only one route refuses it; the command: {results['command']}"
    return results
