#!/bin/sh
# Trains both checkers from their base models, on the shipped ones' mix: sh benchmarks/evidence/train.sh DATA OUT
set -eu
tables=$2/tables
talks=training/checker/talks
python -m benchmarks.evidence.prepare "$1" "$tables"

comeagain train --out "$2/english" --base MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli \
    --steps 2500 --learning-rate 0.001 --held-out $talks/dev/english.txt --held-out "$tables/dev/ragtruth.jsonl" \
    $talks/train/academic.txt --share 0.04 $talks/train/tiers.txt --share 0.04 \
    "$tables/statements.jsonl" --share 0.04 "$tables/refchecker.jsonl" --share 0.02 \
    "$tables/ragtruth.jsonl" --share 0.14 "$tables/ragbench.jsonl" --share 0.01 \
    "$tables/quintd.jsonl" --share 0.02 "$tables/vitaminc.jsonl" --share 0.04 \
    "$tables/claims.jsonl" --share 0.02 "$tables/summedits.jsonl" --share 0.01 \
    "$tables/squad.jsonl" --share 0.02 "$tables/unanswerable.jsonl" --share 0.02 "$tables/general.jsonl" --share 0.04

comeagain train --out "$2/multilingual" --base MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7 \
    --steps 3200 --learning-rate 0.001 --held-out $talks/dev/languages.txt --held-out $talks/dev/passages.txt \
    $talks/train/europe.txt --share 0.1 $talks/train/asia.txt --share 0.085 \
    $talks/train/passages.txt --share 0.055 $talks/train/world.txt --share 0.07 \
    $talks/train/search.txt --share 0.05 $talks/train/explain.txt --share 0.025 \
    $talks/train/shops.txt --share 0.035 $talks/train/services.txt --share 0.03 \
    $talks/train/nearly.txt --share 0.03 $talks/train/translated.txt --share 0.025 \
    $talks/train/iberia.txt --share 0.025 $talks/train/continent.txt --share 0.025 \
    $talks/train/east.txt --share 0.025 $talks/train/south.txt --share 0.02 $talks/train/policies.txt --share 0.025 \
    "$tables/statements.jsonl" --share 0.03 "$tables/refchecker.jsonl" --share 0.02 \
    "$tables/ragtruth.jsonl" --share 0.07 "$tables/claims.jsonl" --share 0.05 "$tables/ragbench.jsonl" --share 0.005 \
    "$tables/xquad.jsonl" --share 0.02 "$tables/vitaminc.jsonl" --share 0.03
