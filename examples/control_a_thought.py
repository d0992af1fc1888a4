"""Cut a thought at its budget, answer with other settings, and keep a word out of both.

This small model was not trained to think, so the prompt opens a thought for it. With a reasoning
model, such as Qwen3, leave out `markers=` and the text that is added to the prompt.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokensampler as ts

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

thinking = ts.Thinking(
    tokenizer,
    budget=24,
    message="... That is enough.\n",
    sampler=ts.Sampler(temperature=0.8, min_tokens=24, end_tokens=[tokenizer.eos_token_id]),
    markers=("Thought:", "Answer:"),
)
stages = [
    ts.BannedPhrases(["water"], tokenizer),
    ts.RepetitionLimit(4, [tokenizer.eos_token_id]),
    ts.Temperature(0),
]
sampler = ts.Sampler(stages=stages, thinking=thinking, seed=1)

chat = [{"role": "user", "content": "What is a cloud made of?"}]
text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
ids = tokenizer.encode(text + "Thought: Let me see.")
generation, cache = sampler.start(ids), None
written = {"thinking": [], "answer": []}

with torch.no_grad():
    while generation.position < 60 and ids != [tokenizer.eos_token_id]:
        output = model(torch.tensor([ids]), past_key_values=cache)
        phase, cache = generation.phase, output.past_key_values
        ids = generation.step(output.logits[:, -1]).tolist()
        written[phase] += ids

for phase, ids in written.items():
    print(f"{phase}: {tokenizer.decode(ids, skip_special_tokens=True)!r}")
assert "water" not in tokenizer.decode(generation.tokens).lower()
assert written["answer"]
