"""The table of operations: every kind of step that a plan can hold."""

import enum


class Kind(enum.IntEnum):
    EDIT = 0  # changes some scores, and runs on any row
    TEMPERATURE = 1  # this and the kinds below need a row with a distribution
    CUT = 2
    MEMORY = 3  # learns from the draw, so it ends the plan


class Op(enum.IntEnum):
    """An operation's twins in `reference/` and in the native core have its name.

    Attributes:
        settings: the names of its numbers, in order. Those left off the end are 0.
        keyword: the keyword of Sampler that gives its first setting or its ids, if there is one.
        off: the values of the first setting with which it does nothing. None stands for the first.
        reach: how much of the history it reads: its "window", the length of its longest
            "sequence", "all" of it, or "" for none.
        follows: the keyword that its own stands right after, in every order that does not place it.
    """

    kind: Kind
    settings: list[str]
    keyword: str
    off: tuple[float, ...]
    reach: str
    follows: str

    def __new__(
        cls,
        number: int,
        kind: Kind = Kind.EDIT,
        settings: str = "",
        keyword: str = "",
        off: tuple[float, ...] = (),
        reach: str = "",
        follows: str = "",
    ) -> "Op":
        op = int.__new__(cls, number)
        op._value_, op.kind, op.settings = number, kind, settings.split()
        op.keyword, op.off, op.reach, op.follows = keyword, off, reach, follows
        return op

    # Sequences of ids are each ended by -1. A bias of -inf bans.
    # fmt: off
    VOCAB_SIZE = 0, Kind.EDIT, "size"  # only ever the first step
    BIAS = 1, Kind.EDIT, "", "logit_bias"  # with ids and values
    ALLOW = 2, Kind.EDIT, "", "allowed_tokens"  # with ids
    REPETITION_PENALTY = (3, Kind.EDIT, "penalty window spares_prompt normalized",
                          "repetition_penalty", (1,), "window")
    PRESENCE_PENALTY = (4, Kind.EDIT, "penalty window spares_prompt",
                        "presence_penalty", (0,), "window")
    FREQUENCY_PENALTY = (5, Kind.EDIT, "penalty window spares_prompt",
                         "frequency_penalty", (0,), "window")
    DRY = (6, Kind.EDIT, "multiplier base allowed window spares_prompt",
           "", (0,), "window")  # with the breakers' sequences
    TEMPERATURE = 7, Kind.TEMPERATURE, "value", "temperature", (1,)
    DYNAMIC_TEMPERATURE = 8, Kind.TEMPERATURE, "low high exponent"
    TOP_K = 9, Kind.CUT, "k keep_ties", "top_k", (0, -1)
    TOP_P = 10, Kind.CUT, "p min_tokens_to_keep keep_ties", "top_p", (1,)
    MIN_P = 11, Kind.CUT, "p min_tokens_to_keep", "min_p", (0,)
    TYPICAL = 12, Kind.CUT, "p min_tokens_to_keep keep_ties", "typical_p", (1,)
    EPSILON = 13, Kind.CUT, "e min_tokens_to_keep", "epsilon_cutoff", (0,)
    ETA = 14, Kind.CUT, "e min_tokens_to_keep", "eta_cutoff", (0,), "", "epsilon_cutoff"
    TOP_H = 15, Kind.CUT, "h", "top_h", (0,), "", "top_n_sigma"
    TOP_N_SIGMA = 16, Kind.CUT, "n", "top_n_sigma", (0,)
    XTC = (17, Kind.CUT, "probability threshold min_tokens_to_keep keep_ties coin",
           "xtc_probability", (0,))  # with the ids that it spares
    MIROSTAT = 18, Kind.MEMORY, "tau eta"
    ADAPTIVE_P = 19, Kind.MEMORY, "target decay"
    BANNED_SEQUENCES = 20, Kind.EDIT, "", "banned_sequences", (), "sequence"  # with sequences
    NO_REPEAT_NGRAM = 21, Kind.EDIT, "n window", "no_repeat_ngram_size", (0,), "window"
    MIN_TOKENS = 22, Kind.EDIT, "n", "min_tokens", (0,)  # with the end tokens' ids
    THINKING_BUDGET = 23, Kind.EDIT, "n", "", (), "all"  # with the start and the end sequence
    P_LESS = 24, Kind.CUT, "on", "p_less", (0,), "", "top_n_sigma"
    # fmt: on
