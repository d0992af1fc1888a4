"""Why this token? Follow one draw through a chain, on a vocabulary small enough to read."""

import numpy as np

import tokensampler as ts

WORDS = ["The", " fog", " rain", " tide", " ferry", " would", " lift", " and", " the", ".", "\n"]


class Tokenizer:
    """explain needs only decode, which the tokenizers of transformers and mlx-lm have too."""

    def decode(self, ids):
        return "".join(WORDS[i] for i in ids)


history = [WORDS.index(word) for word in ("The", " fog", " would", " lift", " and", " the")]
scores = np.array([-3, 5, 4.2, 3.9, 3, -1, -1.5, -2, -2.5, 0.5, 0], np.float32)

sampler = ts.Sampler(repetition_penalty=1.5, temperature=0.8, top_k=6, top_p=0.9, seed=7)
explanation = sampler.explain(scores, tokens=history, tokenizer=Tokenizer(), top=5)
print(Tokenizer().decode(history), "...\n")
print(explanation)

assert explanation.token == sampler.draw(scores, tokens=history).token
