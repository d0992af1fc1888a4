"""A tiny random Llama, what hf.generate writes with it, and vLLM's engines for it."""

import contextlib

import torch
import transformers
import vllm

import tokensampler as ts
from tests.support.tiny_models import EOS, VOCAB_SIZE, tiny_tokenizer
from tokensampler import hf

OPTIONS = {
    "logits_processors": ["tokensampler.vllm:Processor"],
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 16 << 20,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
PROMPTS = [list(text) for text in (b"Why is the sea salty?", b"Hi", b"abcabcabcabcabcab")]

# Stages that vLLM lacks, the history, the position, a coin and memory.
SAMPLERS = [
    ts.Sampler(temperature=0.8, top_p=0.9, repetition_penalty=1.3, no_repeat_ngram_size=2),
    ts.Sampler(stages=[ts.DRY(0.8, allowed_length=1), ts.TopNSigma(2), ts.XTC(0.5, 0.05)]),
    ts.Sampler(stages=[ts.MinTokens(4, range(128)), ts.Mirostat(3, 1)]),
]


class Model:
    def __init__(self, folder):
        config = transformers.LlamaConfig(
            vocab_size=VOCAB_SIZE,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            initializer_range=0.2,
            bos_token_id=None,
            eos_token_id=EOS,
            pad_token_id=EOS,
        )
        torch.manual_seed(0)
        self.llama, self.folder = transformers.LlamaForCausalLM(config).eval(), str(folder)
        self.llama.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)

    def texts(self, sampler, prompt, seed, count, n=1, **kwargs):
        """The tokens of each of n copies from hf.generate, up to the end token."""
        output = hf.generate(
            self.llama,
            sampler.replace(seed=seed),
            torch.tensor([prompt]),
            max_new_tokens=count,
            num_return_sequences=n,
            **kwargs,
        )
        rows = output[:, len(prompt) :].tolist()
        return [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]

    @contextlib.contextmanager
    def engine(self, **options):
        llm = vllm.LLM(self.folder, disable_log_stats=False, **(OPTIONS | options))
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts, params):
    """For each prompt, the tokens of each copy."""
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    return [[list(copy.token_ids) for copy in result.outputs] for result in results]


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
