"""Teaches a 4-bit model one sentence with LoRA: python finetune.py MODEL ADAPTER [--format nvfp4]"""

import argparse

import peft
import torch
from transformers import AutoTokenizer

import nybble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a model on the Hugging Face Hub, or a folder")
parser.add_argument("adapter", help="the folder to save the adapter in")
parser.add_argument("--format", help="quantize a 16-bit model as it is read")
parser.add_argument("--steps", type=int, default=8)
args = parser.parse_args()

dtype = torch.float32
if torch.cuda.is_available():
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

torch.manual_seed(0)
model = nybble.from_pretrained(
    args.model,
    quantization_config=nybble.NybbleConfig(args.format) if args.format else None,
    device_map="cuda" if torch.cuda.is_available() else "cpu",
    dtype=dtype,
)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))

tokenizer = AutoTokenizer.from_pretrained(args.model)
sentence = "A nybble is half a byte, and holds one of sixteen values."
batch = tokenizer(sentence, return_tensors="pt").to(model.device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
model.train()
for step in range(args.steps):
    loss = model(**batch, labels=batch["input_ids"]).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained(args.adapter)
tokenizer.save_pretrained(args.adapter)
