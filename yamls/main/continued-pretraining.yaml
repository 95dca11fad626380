# Goes on from any encoder on your text, also one with no masked-LM head: pass load_path=MODEL.
extends: language-transfer.yaml
run_name: continued-pretraining

# The first half predicts the next token, which makes every token a target.
causal_until: 0.5dur
causal_if_trained: true
