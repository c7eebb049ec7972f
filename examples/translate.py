"""Translate with beam search, and show every hypothesis with its score."""

import argparse

import foredraft

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", nargs="*", default=["The house is small.", "I like to read books."])
parser.add_argument("--model", default="google/flan-t5-small")
parser.add_argument("--language", default="German")
args = parser.parse_args()

engine = foredraft.load(args.model, draft="none")
generator = foredraft.BeamSearchSeq2SeqGenerator(engine, beam_size=4, max_gen_len=(2, 10), compute_scores=True)
translator = foredraft.TextTranslator(generator, source_prefix=f"translate English to {args.language}: ")

translations, output = translator.batch_translate(args.sentences)
for sentence, translation, hypotheses in zip(args.sentences, translations, output.hypotheses, strict=True):
    print(f"{sentence} -> {translation}")
    for hypothesis in hypotheses:
        print(f"  {hypothesis.score:6.2f}  {engine.decode(hypothesis.seq.tolist())}")
