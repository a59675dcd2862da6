"""How far each format and method moves a model's predictions: the table and the plot of docs/accuracy.md.

Each figure is kept in --folder as soon as it is known, so a run that was stopped goes on where it was.
llm-compressor pins its own libraries, so --gptq-python names another Python, which has it.
"""

import argparse
import copy
import functools
import inspect
import itertools
import json
import statistics
import subprocess
import tempfile
import textwrap
import time
import types
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file

import nybble
from nybble._accuracy import calibration, evaluation, text
from nybble._models.footprint import packed_weights

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
# SmolLM2's rows are no multiple of 128, which is int4's usual group.
RECIPES = {
    "nvfp4": ("nvfp4", {}),
    "int4": ("int4", {"block_size": 64}),
    "mxfp4": ("mxfp4", {}),
    "nf4": ("nf4", {}),
    "nf4, nested": ("nf4", {"double_quant": True}),
    "int4, zero points": ("int4", {"block_size": 64, "symmetric": False}),
    "fp4": ("fp4", {}),
    "fp8": ("fp8", {}),
    "mxfp8": ("mxfp8", {}),
    "int8": ("int8", {}),
}
# The last is GPTQ on windows that are spread over the model's table of positions, as nybble's own are.
METHODS = ["absmax", "default", "calibrated", "gptq", "gptq-spread"]
CALIBRATION_TOKENS = 16384
TOKENS_OF_EACH_TEXT = 4096


def applies(label: str, recipe: str, method: str) -> bool:
    if method.startswith("gptq"):
        return recipe in ("nvfp4", "mxfp4", "int4") and (method == "gptq" or label == "GPT-2")
    return method == "default" or "4" in recipe


class Remembered(torch.nn.Module):
    """A model that predicts each batch only once."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.predict = functools.cache(lambda ids: model(torch.tensor(ids), use_cache=False).logits)

    def forward(self, input_ids: torch.Tensor, **_: object) -> object:
        return types.SimpleNamespace(logits=self.predict(tuple(map(tuple, input_ids.tolist()))))


class Study:
    def __init__(self, label: str, arguments: argparse.Namespace) -> None:
        self.name, self.arguments = MODELS[label], arguments
        self.own_text = arguments.folder / f"{label}.pt"
        self.original = nybble.from_pretrained(self.name)
        self.reference = Remembered(copy.deepcopy(self.original).float())
        self.tokenizer = text.load_tokenizer(self.name)
        prose = " ".join(" ".join(topics.values()).split())
        code = "".join(map(inspect.getsource, (argparse, inspect, statistics, subprocess, textwrap)))
        self.windows = torch.cat([self.windows_of(prose), self.windows_of(code)])

    def windows_of(self, content: str) -> torch.Tensor:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            print(content, file=file, flush=True)
            size = TOKENS_OF_EACH_TEXT, evaluation.WINDOW
            return text.read_windows(file.name, self.original, self.tokenizer, *size)

    def calibration_text(self) -> torch.Tensor:
        """What `nybble quantize --calibrate` has the model write. GPTQ gets the same tokens."""
        if not self.own_text.exists():
            config = nybble.NybbleConfig("int8")
            writer = nybble.from_pretrained(self.name, dtype=torch.float32, quantization_config=config)
            size = CALIBRATION_TOKENS, calibration.WINDOW
            torch.save(text.write_windows(writer, self.tokenizer, *size, seed=0), self.own_text)
        return torch.load(self.own_text)

    def by_nybble(self, recipe: str, method: str) -> torch.nn.Module:
        format, options = RECIPES[recipe]
        if method == "calibrated":
            options = options | {"calibrate": nybble.Calibration(self.calibration_text())}
        if method == "absmax":
            options = options | {"scale_rule": "absmax"}
        model = nybble.quantize_model(copy.deepcopy(self.original), format, **options)
        return torch.nn.Module.float(model)  # transformers' own method refuses a quantized model.

    def by_gptq(self, recipe: str, method: str) -> torch.nn.Module:
        model = copy.deepcopy(self.original).float()
        ids = self.calibration_text()
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if method == "gptq-spread":
            inputs |= calibration.spread_positions(model, ids)
        with tempfile.NamedTemporaryFile() as given, tempfile.NamedTemporaryFile() as result:
            torch.save(inputs, given.name)
            script = Path(__file__).with_name("accuracy_gptq.py")
            request = [recipe, self.name, given.name, result.name]
            subprocess.run([self.arguments.gptq_python, script, *request], check=True)
            for name, weight in load_file(result.name).items():
                model.get_parameter(name).data.copy_(weight)
        return model

    def measure(self, recipe: str, method: str) -> dict[str, float]:
        model = (self.by_gptq if method.startswith("gptq") else self.by_nybble)(recipe, method)
        result = evaluation.compare(model, self.reference, self.windows)
        if weights := [nybble.unpack(each) for each in packed_weights(model).values()]:
            result["bits"] = 8 * sum(q.nbytes for q in weights) / sum(q.shape.numel() for q in weights)
        return result


def print_table(results: dict[str, dict[str, float]], label: str) -> None:
    print(f"\n{label}\n\n| Format | Bits | {' | '.join(METHODS)} |\n|---|--:|{'--:|' * len(METHODS)}")
    for recipe in RECIPES:
        row = [results.get(f"{label}/{recipe}/{method}", {}) for method in METHODS]
        cells = [f"{1000 * r['kl']:.1f} ± {1000 * r['kl_error']:.1f}" if r else "" for r in row]
        bits = next((f"{r['bits']:.2f}" for r in row if "bits" in r), "")
        print(f"| {recipe} | {bits} | {' | '.join(cells)} |")


def plot(results: dict[str, dict[str, float]], labels: list[str], path: Path) -> None:
    """A row for each model. In it, a column of marks for each format, at its size."""
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "nybble"}
    layout = {"sharex": "col", "sharey": "row", "width_ratios": (3, 1), "squeeze": False}
    figure, rows = pyplot.subplots(len(labels), 2, figsize=(8, 4 * len(labels)), **layout)
    for label, (narrow, wide) in zip(labels, rows, strict=True):
        legend = {}
        for (index, method), recipe in itertools.product(enumerate(METHODS[1:]), RECIPES):
            found, usual = (results.get(f"{label}/{recipe}/{each}") for each in (method, "default"))
            if not (found and usual):
                continue
            axes, place = narrow if usual["bits"] < 6 else wide, (usual["bits"], 1000 * found["kl"])
            style = {"marker": "osx+"[index], "color": f"C{index}", "ls": ""}
            legend[method] = axes.errorbar(*place, 1000 * found["kl_error"], **style)
            # Formats of one size would hide each other's names, so they take opposite sides.
            side, gap = ("right", -6) if recipe in ("int4", "nf4") else ("left", 6)
            name = {"textcoords": "offset points", "ha": side, "fontsize": 8, "color": style["color"]}
            axes.annotate(recipe, place, (gap, -3), **name)
        narrow.legend(legend.values(), legend, loc="lower left")
        narrow.set(ylim=(0, None), ylabel=f"KL of {label}, millinats", xlim=(4.05, 4.65))
        wide.set(xlim=(7.95, 8.45))
    figure.supxlabel("Bits for each weight", fontsize="medium")
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--formats", nargs="+", default=list(RECIPES), choices=RECIPES)
    parser.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS)
    parser.add_argument("--folder", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--gptq-python", help="without it, GPTQ is left out")
    parser.add_argument("--plot", type=Path, help="a picture of the figures; needs matplotlib")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    log = arguments.folder / "results.jsonl"
    log.touch()
    results = dict(map(json.loads, log.read_text().splitlines()))
    methods = [each for each in arguments.methods if arguments.gptq_python or not each.startswith("gptq")]
    for label in arguments.models:
        study = None
        for recipe, method in ((recipe, method) for recipe in arguments.formats for method in methods):
            key = f"{label}/{recipe}/{method}"
            if key in results or not applies(label, recipe, method):
                continue
            study = study or Study(label, arguments)
            start = time.process_time()
            results[key] = study.measure(recipe, method)
            print(
                f"{key}: KL {results[key]['kl']:.4f}, {time.process_time() - start:.0f} s of CPU", flush=True
            )
            with log.open("a") as file:
                print(json.dumps([key, results[key]]), file=file)
        print_table(results, label)
    if arguments.plot:
        plot(results, arguments.models, arguments.plot)


if __name__ == "__main__":
    main()
