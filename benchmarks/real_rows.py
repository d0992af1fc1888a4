"""Rows of scores from real models, made once and kept under build/. The tests use them too."""

import functools
import os
import subprocess
import sys

import numpy as np

from benchmarks.compiled import BUILD

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
XLMR = "FacebookAI/xlm-roberta-base"
CACHE = BUILD / "rows"
ROWS = 64

SENTENCES = [
    "The ferry left the harbour an hour late, and nobody on board seemed to mind.",
    "To make the soup, fry two onions slowly and add whatever vegetables you have.",
    "Am Abend saßen wir noch lange im Garten und sprachen über den kommenden Winter.",
    "La bibliothèque du quartier ferme plus tôt pendant les vacances d'été.",
    "El tren de la mañana cruza el valle antes de que salga el sol.",
    "Вчера мы долго гуляли по старому городу и нашли маленькое кафе.",
    "今天下午我们在图书馆讨论了明年的旅行计划。",
    "Watoto walicheza mpira uwanjani hadi jua lilipozama.",
]
STORY = (
    "The ferry left the harbour an hour late, and nobody on board seemed to mind. "
    "A woman near the stern was peeling an orange for her son, who kept asking how deep "
    "the water was. The captain said that the fog would lift by noon. It did not, and so "
    "we crept along the coast, listening for the bell on the northern rocks."
)


def masked_inputs():
    """Sentences in seven languages, each with one token masked, and where the mask stands."""
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(XLMR)
    each = ROWS // len(SENTENCES)
    inputs = tokenizer(
        [s for s in SENTENCES for _ in range(each)], padding=True, return_tensors="pt"
    )
    inner = inputs["attention_mask"].sum(1) - 2
    places = 1 + (torch.arange(ROWS) % each) * inner // each
    inputs["input_ids"][torch.arange(ROWS), places] = tokenizer.mask_token_id
    return inputs, places


def _xlmr_scores():
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_pretrained(XLMR)
    inputs, places = masked_inputs()
    return model.lm_head(model.roberta(**inputs).last_hidden_state[range(ROWS), places])


def _smollm_scores():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(SMOLLM)(STORY, return_tensors="pt")
    return model(**inputs).logits[0, -ROWS:]


def _path(model):
    return CACHE / f"{model.split('/')[1]}.npy"


@functools.cache
def real_rows(model):
    """float32 [64, V], read-only: V is 250,002 for XLMR and 49,152 for SMOLLM."""
    if not _path(model).exists():
        # In a process of its own, since the caller may have the emulator in place of torch.cuda.
        subprocess.run([sys.executable, "-m", __name__, model], cwd=BUILD.parent, check=True)
    rows = np.load(_path(model))
    rows.flags.writeable = False
    return rows


def _save(model):
    import torch

    with torch.no_grad():
        scores = {XLMR: _xlmr_scores, SMOLLM: _smollm_scores}[model]()
    CACHE.mkdir(parents=True, exist_ok=True)
    own = CACHE / f"{os.getpid()}.npy"  # so that no other process finds half a file
    np.save(own, scores.numpy())
    own.replace(_path(model))


if __name__ == "__main__":
    _save(sys.argv[1])
