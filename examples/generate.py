"""Answers a question with a 4-bit model: python generate.py MODEL [--format nvfp4]

A quantized checkpoint is loaded as it is. With --format, a 16-bit one is quantized as it is read.
"""

import argparse

import torch
from transformers import AutoTokenizer

import nybble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a model or an adapter, on the Hugging Face Hub or in a folder")
parser.add_argument("--format", help="quantize a 16-bit model as it is read")
parser.add_argument("--question", default="What is the capital of France?")
args = parser.parse_args()

model = nybble.from_pretrained(
    args.model,
    quantization_config=nybble.NybbleConfig(args.format) if args.format else None,
    device_map="cuda" if torch.cuda.is_available() else "cpu",
)
print(nybble.footprint(model))

tokenizer = AutoTokenizer.from_pretrained(args.model)
chat = [{"role": "user", "content": args.question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
