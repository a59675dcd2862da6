"""Activations for the CPU's benchmarks. How widely they spread decides which multiplier a token gets."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why does a river bend, and why do its bends move over the years? Explain it to a child."
# One for each distinct input of a layer.
PROJECTIONS = ("q_proj", "o_proj", "up_proj", "down_proj")


def load_model() -> tuple[torch.nn.Module, Tensor]:
    """And the tokens of the question."""
    import transformers

    transformers.logging.disable_progress_bar()
    chat = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16), chat["input_ids"]


@functools.cache
def recording() -> list[Tensor]:
    """What each projection gets as the model reads the question, in order, with the last token first."""
    model, prompt = load_model()
    inputs = []
    for name, module in model.named_modules():
        if name.endswith(PROJECTIONS):
            module.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].flip(0)))
    with torch.no_grad():
        model(prompt)
    return inputs


def recorded(rows: int, cols: int) -> Tensor:
    """The model is narrow, so a row joins the inputs of successive projections. The first starts in the
    middle layer, and each further one at the next token and layer."""
    inputs = torch.cat(recording(), 1)
    row = torch.arange(rows)[:, None]
    layers = len(recording()) // len(PROJECTIONS)
    start = (layers // 2 + row) * (inputs.shape[1] // layers)
    return inputs[row % len(inputs), (start + torch.arange(cols)) % inputs.shape[1]]


def recorded_last(rows: int, cols: int) -> Tensor:
    """The last down projection's, which spread most widely."""
    inputs = recording()[-1]
    return inputs[torch.arange(rows)[:, None] % len(inputs), torch.arange(cols) % inputs.shape[1]]


def normal(rows: int, cols: int) -> Tensor:
    return torch.randn(rows, cols).bfloat16()


def spread(rows: int, cols: int) -> Tensor:
    return normal(rows, cols) * 2.0 ** torch.randint(-20, 20, (rows, cols)).bfloat16()


def with_outliers(x: Tensor, tokens: slice) -> Tensor:
    x[tokens, ::32] *= 4096
    return x


def with_tiny(rows: int, cols: int, every: int) -> Tensor:
    """Just too few to give up fixed point for, beside one token that must."""
    x = (1 + torch.rand(rows, cols) / 2).bfloat16()
    x[:, ::every] *= 2**-20
    return with_outliers(x, slice(1, 2))


def with_vanishing(x: Tensor, tokens: slice) -> Tensor:
    """Too small for the bfloat16 instructions."""
    x[tokens, 0] = 2**-100
    return x


DISTRIBUTIONS: dict[str, Callable[[int, int], Tensor]] = {
    "Normal": normal,
    "Recorded": recorded,
    "Recorded at the last down projection": recorded_last,
    "Spread over 40 powers of two": spread,
    "One outlier in every 32": lambda *shape: with_outliers(normal(*shape), slice(None)),
    "The same in all tokens but one": lambda *shape: with_outliers(normal(*shape), slice(1, None)),
    **{
        f"The same in one token, and one value in {every} tiny": functools.partial(with_tiny, every=every)
        for every in (34, 7)
    },
    "A value of 2^-100 in every token": lambda *shape: with_vanishing(normal(*shape), slice(None)),
    "The same in all tokens but the first": lambda *shape: with_vanishing(normal(*shape), slice(1, None)),
}
