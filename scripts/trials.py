"""The runs that time_to_quality.py makes. Each is a recipe and its overrides."""

C = "model.model_config"
SEEDS = (17, 18, 19)

# All peers have Muon, the sparse head, 30% masking, no dropout, and the larger initial weights that suit this width.
MOSAIC = (
    f"mosaic-bert-small-fast {C}.hidden_size=128 {C}.num_attention_heads=2 {C}.intermediate_size=512 "
    f"{C}.initializer_range=0.08"
)
BERT = f"{MOSAIC} model.name=hf_bert model.sparse_head=true"
MODERNBERT = f"{BERT} model.model_type=modernbert {C}.hidden_dropout_prob=null {C}.attention_probs_dropout_prob=null"
PEERS = {"mosaic": MOSAIC, "bert": BERT, "modernbert": MODERNBERT}

SHORT = "max_duration=130ba"
ENCODER = f"encoder-tiny {SHORT}"
ABLATIONS = {
    "no-causal": "causal_until=null",
    "no-input-mixing": f"{C}.input_mixing=false",
    "no-neighbour-mixing": f"{C}.neighbour_mixing=false",
    "no-alibi": f"{C}.alibi_slopes=[]",
    "no-rope": f"{C}.rope_theta=null",
    "post-norm": f"{C}.pre_norm=false",
    "no-unigram-bias": "unigram_bias=false",
    "one-rate": "optimizer.embedding_lr_scale=1 optimizer.vector_lr_scale=1",
    "falling-masks": "mlm_probability=0.4 final_mlm_probability=0.15",
    "spans": "mlm_span_length=2",
    "windows": f"{C}.layer_windows=[0,16,16]",
}
RATES = ("4e-3", "8e-3", "1.6e-2")


def _at_width(width: int) -> str:
    return f"{C}.hidden_size={width} {C}.intermediate_size={4 * width} {C}.initializer_range={0.57 / width**0.5:.3f}"


TRIALS = {
    **{f"peer-{name}": f"{words} max_duration=3200ba optimizer.lr=5e-3" for name, words in PEERS.items()},
    **{f"encoder-130-seed{seed}": f"{ENCODER} seed={seed}" for seed in SEEDS},
    **{f"encoder-900-seed{seed}": f"encoder-tiny max_duration=900ba seed={seed}" for seed in SEEDS},
    "encoder-200": "encoder-tiny max_duration=200ba",
    "modernbert-200": f"{MODERNBERT} max_duration=200ba optimizer.lr=8e-3",
    **{f"lr-{name}-{lr}": f"{words} {SHORT} optimizer.lr={lr}" for name, words in PEERS.items() for lr in RATES},
    **{f"lr-encoder-{lr}": f"{ENCODER} optimizer.lr={lr}" for lr in RATES},
    **{f"ablation-{name}": f"{ENCODER} {words}" for name, words in ABLATIONS.items()},
    **{f"width-{n}-{lr}": f"{ENCODER} {_at_width(n)} optimizer.lr={lr}" for n in (256, 512) for lr in RATES},
    "large-encoder": f"encoder-tiny {_at_width(256)} max_duration=7600ba causal_until=0.15dur optimizer.lr=5e-3",
    "large-modernbert": f"{MODERNBERT} {_at_width(256)} {C}.num_attention_heads=4 {C}.initializer_range=0.055 "
    "max_duration=7600ba optimizer.lr=4e-3",
}
