"""lm-evaluation-harness samples the same outputs at batch sizes 1 and 4.

Needs `pip install lm-eval accelerate`. The model is tiny and random.
"""

import functools

import torch
from datasets import Dataset
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import tokensampler as ts
from tokensampler import hf

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
torch.manual_seed(0)
sizes = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=1.0, **sizes))
model = model.double().eval()  # in lower precision, the batch can shift a model's own scores

questions = ["The ferry", "To make a good soup, first", "Why?", "Name a colour that is not red."]
documents = Dataset.from_dict({"question": questions, "answer": [""] * len(questions)})
task = {
    "task": "four_questions",
    "custom_dataset": lambda **_: {"test": documents},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "question",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
    "metric_list": [{"metric": "bypass"}],
    "repeats": 2,
}

# The glue. The harness asks for greedy, and the processor leaves it one token to take.
sampler = ts.Sampler(temperature=0.8, top_p=0.9, seed=1)
processor = hf.SamplerLogitsProcessor(sampler, by_prompt=True)
model.generate = functools.partial(model.generate, logits_processor=[processor])


def outputs(batch_size):
    sampler.reset()  # it forgets how often it has seen each prompt
    harness = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)
    no_stock_tasks = TaskManager(include_defaults=False)
    results = simple_evaluate(harness, tasks=[dict(task)], task_manager=no_stock_tasks)
    return [sample["resps"][0] for sample in results["samples"]["four_questions"]]


one, four = outputs(1), outputs(4)
for question, samples in zip(questions, one, strict=True):
    print(f"{question!r}: {samples!r}")
assert one == four
assert all(first != second for first, second in one)
print("The outputs are the same at batch sizes 1 and 4.")
