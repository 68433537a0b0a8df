"""Log-probabilities from transformers, teacher-forced on the tokens that Yoke read and wrote."""

import collections
import copy
import dataclasses

import torch
from checkpoints import DEQUANTIZED
from transformers import AutoModelForCausalLM

# It builds a plan for each new shape, which takes far longer than these small runs.
torch.backends.cuda.enable_cudnn_sdp(False)


def cast_weights(model, dtype):
    """As from_pretrained(dtype=...) would. Module.to would also round the RoPE frequencies, and inflate the error."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


@dataclasses.dataclass
class Scores:
    """Parallel lists: Yoke said that `token` follows `position` of `sequence` with log-probability `logprob`."""

    sequence: tuple
    positions: list = dataclasses.field(default_factory=list)
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)


def scores_of(record, phase):
    """What an output record claims about its prompt ("prefill") or its generated tokens ("decode")."""
    prompt = record["prompt_token_ids"]
    if phase == "prefill":
        first, steps = 0, (prompt[1:], record["prompt_logprobs"][1:], record["prompt_top_logprobs"][1:])
    else:
        first, steps = len(prompt) - 1, (record["token_ids"], record["logprobs"], record["top_logprobs"])
    scores = Scores(tuple(prompt + record["token_ids"]))
    for position, (token, logprob, top) in enumerate(zip(*steps, strict=True), first):
        scores.positions += [position] * (1 + len(top))
        scores.tokens += [token, *(entry["token_id"] for entry in top)]
        scores.logprobs += [logprob, *(entry["logprob"] for entry in top)]
    return scores


class Reference:
    def __init__(self, model):
        self.model = model
        self.states = {}

    @classmethod
    def load(cls, folder, device):
        """In float32."""
        dense = folder / DEQUANTIZED if (folder / DEQUANTIZED).exists() else folder
        return cls(cast_weights(AutoModelForCausalLM.from_pretrained(dense, dtype="auto").to(device), torch.float32))

    def rounded_to(self, dtype):
        return Reference(cast_weights(copy.deepcopy(self.model), getattr(torch, dtype)))

    @torch.no_grad()
    def remember(self, sequences):
        """Runs sequences of like length together. Attention is causal, so padding on the right changes nothing."""
        batches = collections.defaultdict(list)
        for sequence in sorted(set(sequences) - self.states.keys()):
            batches[len(sequence).bit_length()].append(sequence)
        for batch in batches.values():
            width = max(map(len, batch))
            tokens = torch.tensor([sequence + (0,) * (width - len(sequence)) for sequence in batch])
            states = self.model.model(tokens.to(self.model.device), use_cache=False).last_hidden_state
            self.states |= zip(batch, states, strict=True)

    @torch.no_grad()
    def distributions(self, sequence, first, last):
        """[last - first + 1, vocabulary]: log-probabilities of what follows those positions."""
        self.remember([sequence])
        return self.model.lm_head(self.states[sequence][first : last + 1]).float().log_softmax(-1)

    def logprobs(self, all_scores):
        """This model's values for the same claims, end to end."""
        self.remember(scores.sequence for scores in all_scores)
        values = []
        for scores in (scores for scores in all_scores if scores.positions):
            first, last = scores.positions[0], scores.positions[-1]
            rows = [position - first for position in scores.positions]
            values.append(self.distributions(scores.sequence, first, last)[rows, scores.tokens])
        return torch.cat(values).cpu()

    def greedy_regret(self, record):
        """The most by which a generated token was less likely than the best one."""
        prompt, tokens = record["prompt_token_ids"], record["token_ids"]
        rows = self.distributions(tuple(prompt + tokens), len(prompt) - 1, len(prompt) + len(tokens) - 2)
        return float((rows.max(-1).values - rows[list(range(len(tokens))), tokens]).max())
