"""An ordinary transformers script, which knows nothing of tensorweir. It downloads 1 GB.

tensorweir run --limit 750m -- python examples/job.py           # is killed
tensorweir run --limit 750m --auto -- python examples/job.py    # finishes
"""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

name = "google/flan-t5-base"
model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype="bfloat16")
tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("Translate to German: The house is small.", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16)[0], skip_special_tokens=True))
