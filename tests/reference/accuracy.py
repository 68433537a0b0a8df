"""Runs many small `yoke generate` jobs side by side, and measures their distance from transformers."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import random
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from checkpoints import FORMATS, download, has_router, write_checkpoint
from harness import ROOT, from_json_lines, run_yoke, to_json_lines
from mps import mps_environment
from multimodal import REAL_HEADS
from references import Reference, claims_of
from tokenizers import Tokenizer

# The jobs have the other cores.
torch.set_num_threads(1)

# (prompt tokens, new tokens). The batch shrinks to one, and long prompts span chunks, pages and every window.
FEW_REQUESTS = ((150, 6), (33, 20), (1, 12), (16, 3))
MANY_REQUESTS = (*FEW_REQUESTS, (300, 28), *((2 + i % 7, 2 + i % 15) for i in range(35)))
# Where a router's experts nearly tie, any rounding may swap them, and that one token has the largest error. It takes
# thousands of tokens until both Yoke and transformers have had their share of such swaps.
ROUTED_REQUESTS = ((150, 250),) * 8
LONG_PROMPTS = ((2200, 24), (2100, 24))
LONGER_PROMPTS = ((5000, 24), (3100, 24))  # Take their place in REAL_HEADS.
LARGE = "llama-3.2-1b"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclasses.dataclass(frozen=True)
class Job:
    model: str  # A name that write_checkpoint knows, or a hub id.
    ranks: int = 1
    stages: int = 1
    dtype: str = "auto"
    all_reduce: str = "auto"
    deterministic: str = "run"
    cuda_graphs: bool = True
    repeat: bool = False  # Tells a second run of a job from the first.
    # Scoring a prompt keeps its steps short. Without it they have hundreds of rows, of which few are sampled.
    long_steps: bool = False
    long_prompts: bool = False  # Adds LONG_PROMPTS, and with long_steps has steps of over 2,048 rows.
    replicas: int = 1
    speculation: str = ""  # "ngram", whose drafts are mostly rejected, or "draft_model": the model drafts for itself.

    @property
    def phases(self):
        return ("decode",) if self.long_steps else ("prefill", "decode")

    def __str__(self):
        changed = (field.name for field in dataclasses.fields(self)[2:] if getattr(self, field.name) != field.default)
        return "-".join([self.model, f"ranks={self.ranks}", *(f"{name}={getattr(self, name)}" for name in changed)])


@dataclasses.dataclass
class Error:
    """Absolute differences between log-probabilities."""

    largest: float
    mean: float

    @classmethod
    def between(cls, values, exact):
        differences = (values - exact).abs()
        return cls(float(differences.max()), float(differences.mean()))

    def __str__(self):
        return f"max {self.largest:.1e} mean {self.mean:.1e}"


def make_requests(folder, sizes, prompt_logprobs):
    """Real text where there is a tokenizer. Every other request samples, since greedy output soon repeats itself."""
    draw = random.Random(0)
    if (folder / "tokenizer.json").exists():
        tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode((ROOT / "LICENSE").read_text()).ids
    else:
        count = max(2000, 2 * max(sizes)[0])
        config = json.loads((folder / "config.json").read_text())
        tokens = draw.choices(range(config.get("text_config", config)["vocab_size"]), k=count)
    common = {"ignore_eos": True, "prompt_logprobs": prompt_logprobs, "top_logprobs": 3, "repetition_penalty": 1}
    requests = []
    for index, (prompt, new) in enumerate(sizes):
        start = draw.randrange(len(tokens) - prompt)
        sampling = {"max_tokens": new, "temperature": index % 2, "seed": index}
        requests.append({"prompt_token_ids": tokens[start : start + prompt], **sampling, **common})
    return requests


class Runner:
    """The jobs of one device. They run in the order started, with about as many ranks at once as there are cores."""

    def __init__(self, device, sizes, scratch, environment):
        self.device, self.sizes, self.scratch, self.environment = device, sizes, scratch, environment
        self.folder = functools.cache(self._make_folder)
        self.reference = functools.lru_cache(4)(self._load_reference)
        self._capacity = min(max(len(os.sched_getaffinity(0)) - 2, 4), 8)
        self._cores = threading.Semaphore(self._capacity)
        self._turn = threading.Lock()
        self._futures = {}
        self.pool = concurrent.futures.ThreadPoolExecutor(self._capacity)

    def sizes_of(self, job):
        long_prompts = LONGER_PROMPTS if job.model in REAL_HEADS else LONG_PROMPTS
        routed = ROUTED_REQUESTS if job.dtype != "float32" and has_router(job.model) else ()
        return [*(long_prompts if job.long_prompts else ()), *self.sizes, *routed]

    def start(self, job):
        if job not in self._futures:
            folder = self.folder(job.model)
            requests = self.scratch / f"{len(self._futures)}.jsonl"
            requests.write_text(to_json_lines(make_requests(folder, self.sizes_of(job), not job.long_steps)))
            self._futures[job] = self.pool.submit(self._run, job, folder, requests)
        return self._futures[job]

    def records(self, job):
        records = self.start(job).result()
        assert [(len(record["prompt_token_ids"]), len(record["token_ids"])) for record in records] == self.sizes_of(job)
        return records

    def error(self, job, phase, stand_in=None):
        """Of Yoke against float32 transformers; or of transformers in the dtype `stand_in`, on the same tokens."""
        claims = claims_of(self.records(job), phase)
        values = self.reference(job.model, stand_in).logprobs(claims) if stand_in else torch.tensor(claims.logprobs)
        return Error.between(values, self.reference(job.model).logprobs(claims))

    def greedy_regret(self, job):
        return self.reference(job.model).regret(claims_of(self.records(job)[::2], "decode", alternatives=False))

    def _make_folder(self, model):
        if model == "smollm2-cut" and "YOKE_SMOLLM2_CUT" in os.environ:
            return Path(os.environ["YOKE_SMOLLM2_CUT"]).resolve()
        from_hub = "/" in model or model == "smollm2-cut"
        try:
            return download(model) if "/" in model else write_checkpoint(model, self.scratch / model, self.device)
        except OSError as error:
            if not from_hub:
                raise
            return pytest.skip(f"{model} is not in the cache, and the hub does not serve it: {type(error).__name__}")

    def _load_reference(self, model, dtype=None):
        if not dtype:
            return Reference.load(self.folder(model), self.device)
        fp8_inputs = self.device == "cuda" and model in FORMATS and FORMATS[model].fp8_inputs
        return self.reference(model).rounded_to(dtype, lambda name: fp8_inputs and FORMATS[model].converts(name))

    def _run(self, job, folder, requests):
        settings = {
            "model": folder,
            "input": requests,
            "dtype": job.dtype,
            "deterministic": job.deterministic,
            "pipeline-parallel-size": job.stages,
            "data-parallel-size": job.replicas,
            "max-model-len": 512,
            "max-num-seqs": 48,
            "max-num-batched-tokens": 256 if job.long_steps else 128,
            "kv-cache-tokens": 4096,
            "threads": 1,
        }
        if job.long_prompts:
            settings |= {"max-model-len": 2304, "max-num-batched-tokens": 4096, "kv-cache-tokens": 8192}
        if job.long_prompts and job.model in REAL_HEADS:
            settings |= {"max-model-len": 5120, "kv-cache-tokens": 12288}
        if job.model in FORMATS and not FORMATS[job.model].settings:
            settings["quantization"] = "fp8"
        if job.speculation:
            drafter = {"prompt-lookup-min": 1} if job.speculation == "ngram" else {"speculative-model": folder}
            settings |= {"speculative-method": job.speculation, **drafter}
        if self.device == "cuda":
            settings |= {"all-reduce": job.all_reduce, "cuda-graphs": str(job.cuda_graphs).lower()}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        timeout = 1200 if self.device == "cpu" and job.model in (LARGE, GRANITE, *REAL_HEADS) else 120
        cores = min(job.ranks, self._capacity)
        with self._turn:
            for _ in range(cores):
                self._cores.acquire()
        try:
            options = {"ranks": job.ranks, "device": self.device, "env": self.environment, "timeout": timeout}
            return from_json_lines(run_yoke("generate", *flags, **options).stdout)
        finally:
            self._cores.release(cores)


def selected_jobs(request, device):
    """The jobs of this module's selected tests on `device`, grouped by model."""
    jobs = collections.defaultdict(list)
    for item in request.session.items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        unwanted = item.get_closest_marker("slow") and "slow" not in request.config.option.markexpr
        if item.path == request.path and parameters.get("runner", device) == device and not unwanted:
            for job in (value for value in parameters.values() if isinstance(value, Job)):
                jobs[job.model].append(job)
    return jobs.values()


@contextlib.contextmanager
def started_runner(request, device, sizes):
    """For a module's `runner` fixture. Starts the jobs that its tests will ask for, so they run during the checks."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if device == "cuda" else None) as scratch,
        mps_environment() if device == "cuda" else contextlib.nullcontext({}) as environment,
    ):
        runner = Runner(device, sizes, Path(scratch), environment)
        try:
            for jobs in selected_jobs(request, device):
                with contextlib.suppress(pytest.skip.Exception):
                    for job in jobs:
                        runner.start(job)
            yield runner
        finally:
            runner.pool.shutdown(cancel_futures=True)
            runner.reference.cache_clear()
