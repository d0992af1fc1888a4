"""Cut a thought at its budget, answer with other settings, and keep a word out of both.

This small model was not trained to think, so the prompt opens a thought for it. With a reasoning
model, such as Qwen3, leave out `markers=` and the text that is added to the prompt.
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

import tokensampler as ts
from tokensampler import hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).float()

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
    ts.MinTokens(8, [tokenizer.eos_token_id]),
    ts.Temperature(0),
]
sampler = ts.Sampler(stages=stages, thinking=thinking, seed=1)

chat = [{"role": "user", "content": "What is a cloud made of?"}]
text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(text + "Thought: Let me see.", return_tensors="pt")
output = hf.generate(model, sampler, **inputs, max_new_tokens=60)

# A generation can follow tokens that were drawn elsewhere, and tell the phase of each.
generation = sampler.start(inputs.input_ids)
written = {"thinking": [], "answer": []}
for token in output[0, len(generation.prompt) :].tolist():
    written[generation.phase].append(token)
    generation.append(token)

for phase, ids in written.items():
    print(f"{phase}: {tokenizer.decode(ids, skip_special_tokens=True)!r}")
assert "water" not in tokenizer.decode(generation.tokens).lower()
assert written["answer"]
