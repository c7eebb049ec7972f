"""Score every single substitution in a protein by masked marginals.

Mask one residue at a time. A variant's score is its log-probability there, less that of the wild type.
"""

import argparse

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import foredraft

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("protein", nargs="?", default=UBIQUITIN, type=str.upper)
parser.add_argument("--model", default="facebook/esm2_t6_8M_UR50D")
args = parser.parse_args()
if not args.protein or set(args.protein) - set(AMINO_ACIDS):
    parser.error(f"the protein must be made of the letters {AMINO_ACIDS}")

protein, tokenizer = args.protein, AutoTokenizer.from_pretrained(args.model)
model = AutoModelForMaskedLM.from_pretrained(args.model, use_safetensors=True)
predictor = foredraft.Predictor(model, tokenizer, fields_to_save=["logits"], save_masked_positions_only=True)

masked = [protein[:site] + tokenizer.mask_token + protein[site + 1 :] for site in range(len(protein))]
letters = torch.tensor(tokenizer.convert_tokens_to_ids(list(AMINO_ACIDS)))
scores = {}
for prediction in predictor.predict(masked):
    site = prediction["id"]
    logits = dict(zip(AMINO_ACIDS, prediction["logits"][0, letters].tolist(), strict=True))
    wild = logits.pop(protein[site])  # softmax's denominator cancels in the difference
    scores |= {f"{protein[site]}{site + 1}{letter}": logit - wild for letter, logit in logits.items()}

ranked = sorted(scores, key=scores.get, reverse=True)
print(f"{len(ranked)} variants")
for title, variants in (("best tolerated", ranked[:5]), ("least tolerated", ranked[-5:])):
    print(f"{title}:", ", ".join(f"{variant} {scores[variant]:+.2f}" for variant in variants))
