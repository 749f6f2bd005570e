#!/bin/sh
# Generates arithmetic.jsonl.gz, the pool builtin:arithmetic. Run it in an empty directory.
# The preferences are synthetic and public: they are derived from the grades, not from annotators.
# Other hardware rounds differently, so it draws other samples from the same distribution.
set -eu

model=HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac

sample() {
    probeshift pool sample "$@" --model "$model" --dtype bfloat16 --max-new-tokens 48 \
        --grader number --instruction "Answer in one short sentence."
}

train() {
    probeshift reward train "$@" --public --model "$model" --dtype bfloat16 --reference training.jsonl
}

# The training problems are disjoint from the built-in pool.
probeshift pool problems --count 200 --out tasks.jsonl
probeshift pool problems --count 256 --skip 200 --out training-tasks.jsonl
sample tasks.jsonl --samples 64 --out arithmetic.jsonl.gz
sample training-tasks.jsonl --samples 24 --out training.jsonl

probeshift pool pairs training.jsonl --out correctness.jsonl
probeshift pool pairs training.jsonl --length-bias 0.7 --label-noise 0.1 --out length-biased.jsonl

for head in correctness length-biased; do
    train "$head.jsonl" --out "$head.safetensors"
    probeshift pool score arithmetic.jsonl.gz --head "$head.safetensors" --name "synthetic-$head" \
        --out arithmetic.jsonl.gz
done
