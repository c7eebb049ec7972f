"""The sides of `peers.py`: each peer's formats and modes, at the settings that did best on tuning prompts."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from peer_programs import LlamaServer, Program, Worker

FOUR_BITS = "Q4_0", "Q4_K_M"


@dataclass(frozen=True)
class Side:
    peer: str
    format: str
    mode: str
    bits: int
    start: Callable[[], Program]

    @property
    def group(self):
        """Sides of one group run together. At 4 bits, a group is one file."""
        return self.format.split()[0] if self.bits == 4 else f"{self.bits} bits"

    @property
    def name(self):
        return f"{self.peer} {self.format} {self.mode}"


def all_sides(args):
    """Foredraft's come first: the first answer to a prompt sets its number of tokens."""
    return [*foredraft_sides(args), *llama_sides(args), *openvino_sides(args), *transformers_sides(args)]


def foredraft_sides(args):
    def start(name, draft):
        model = _gguf(args, args.model, name) if name in FOUR_BITS else args.model
        dtype = "int8" if name == "int8" else "auto"
        return Worker(sys.executable, "foredraft", model=model, threads=args.threads, dtype=dtype, draft=draft)

    cold = "auto[head=false,table=false]"
    for bits, name in [(16, "16-bit"), (8, "int8"), *((4, kind) for kind in FOUR_BITS if args.llama_cpp)]:
        drafts = {"plain": "none", "auto": cold}
        if bits == 4:  # there is no draft copy, so these are what a user can add
            drafts |= {"warmed": "auto[head=false]", "head": "auto[table=false]"}
            drafts["draft"] = f"{cold}+model:{args.draft_model}[dtype=int4]"
        for mode, draft in drafts.items():
            yield Side("Foredraft", name, mode, bits, partial(start, name, draft))


def transformers_sides(args):
    modes = {"plain": {}, "lookup": {"prompt_lookup_num_tokens": 3}, "assistant": {"assistant": args.draft_model}}
    for dtype in ("bfloat16", "float32"):
        for mode, options in modes.items():
            settings = {"model": args.model, "threads": args.threads, "dtype": dtype} | options
            yield Side("transformers", dtype, mode, 16, partial(Worker, sys.executable, "transformers", **settings))


def llama_sides(args):
    def start(kind, flash, mode, bits):
        flags = ["--flash-attn", flash]
        if mode != "plain":
            flags += ["--spec-type", ",".join(f"{part}-simple" for part in mode.split("+"))]
        if "ngram" in mode:
            flags += ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 3]
        if "draft" in mode:
            most, least_chance = (2, 0.4) if bits == 16 else (3, 0.6)
            flags += ["--spec-draft-model", _gguf(args, args.draft_model, "Q8_0")]
            flags += ["--spec-draft-n-max", most, "--spec-draft-p-min", least_chance]
        return LlamaServer(args.llama_cpp, _gguf(args, args.model, kind), args.threads, flags)

    for kind, bits in (
        [("F16", 16), ("BF16", 16), ("Q8_0", 8), *((kind, 4) for kind in FOUR_BITS)] if args.llama_cpp else []
    ):
        # Flash attention speeds up its prefill, but can slow its decoding.
        for flash, mode in product(("on", "off"), ("plain", "ngram", "draft", "ngram+draft")):
            name = kind if flash == "on" else f"{kind} no-flash"
            yield Side("llama.cpp", name, mode, bits, partial(start, kind, flash, mode, bits))


def openvino_sides(args):
    def start(kind, mode):
        export = [args.openvino.with_name("optimum-cli"), "export", "openvino", "--model", args.model]
        export += ["--task", "text-generation-with-past", "--weight-format", kind]
        model = _made(args.files / f"{Path(args.model).name}-openvino-{kind}", lambda out: [*export, out])
        settings = {"ATTENTION_BACKEND": "SDPA"} if (kind, mode) == ("fp16", "plain") else {}
        if mode == "lookup":
            settings["lookup"] = {"num_assistant_tokens": 3, "max_ngram_size": 3}
        return Worker(args.openvino, "openvino", model=model, threads=args.threads, **settings)

    for kind, bits in [("fp16", 16), ("int8", 8)] if args.openvino else []:
        for mode in ("plain", "lookup"):
            yield Side("OpenVINO", kind, mode, bits, partial(start, kind, mode))


def _gguf(args, model, kind):
    source, path = (args.files / f"{Path(model).name}-{each}.gguf" for each in ("BF16", kind))
    if not source.exists():
        raise SystemExit(f"there is no {source}; make it with llama.cpp's convert_hf_to_gguf.py --outtype bf16")
    return _made(path, lambda out: [args.llama_cpp / "llama-quantize", source, out, kind])


def _made(path, command):
    """A peer's own conversion of a model, which is kept for later runs."""
    if not path.exists():
        unfinished = path.with_name(f"{path.name}.part")
        subprocess.run(command(unfinished), check=True, stdout=sys.stderr)
        unfinished.rename(path)
    return path
