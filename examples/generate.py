"""Generate text with a Hugging Face model in MXFP8: python examples/generate.py [NAME_OR_FOLDER]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mx_kernels as mx

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)

mx.quantize_model(model, weights="mxfp8")
model.forward = torch.compile(model.forward, backend="mx_fusion")

inputs = tokenizer("The capital of France is", return_tensors="pt").to(device)
# A static cache gives every decode step the same shapes, and disable_compile stops a second compilation by generate.
output = model.generate(**inputs, max_new_tokens=16, cache_implementation="static", disable_compile=True)
print(tokenizer.decode(output[0]))
