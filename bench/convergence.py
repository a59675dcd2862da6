"""Fine-tunes all of a small model with each optimizer, on the same batches, and prints its losses.

The text is the language reference that comes with Python. 64 windows of it are held out.
"""

import argparse
import copy
import statistics
from pydoc_data.topics import topics
from typing import Any

import bitsandbytes
import torch
import transformers

import nybble

OPTIMIZERS = {
    "float32 AdamW": torch.optim.AdamW,
    "nybble's AdamW8bit": nybble.optim.AdamW8bit,
    "bitsandbytes' AdamW8bit": bitsandbytes.optim.AdamW8bit,
}


def train(model: Any, kind: Any, batches: torch.Tensor, lr: float) -> list[float]:
    optimizer = kind(model.parameters(), lr=lr, weight_decay=0.01)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    losses = []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def mean_loss(model: Any, windows: torch.Tensor) -> float:
    return statistics.mean(model(each, labels=each).loss.item() for each in windows[:, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    )
    windows = tokens.unfold(0, args.length, args.length).to(args.device)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out, rest = windows[:64], windows[64:]
    batches = rest[: args.steps * args.batch].unflatten(0, (args.steps, args.batch))

    start = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    print(f"{'before training':24} held out {mean_loss(start, held_out):.5f}", flush=True)
    for name, kind in OPTIMIZERS.items():
        last = statistics.mean(train(model := copy.deepcopy(start), kind, batches, args.lr)[-20:])
        print(f"{name:24} held out {mean_loss(model, held_out):.5f}   last 20 steps {last:.5f}", flush=True)


if __name__ == "__main__":
    main()
