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
# The same model on the faster, unpadded path. It starts from the weights that transformers draws.
MODERNBERT_START = "MODERNBERT_START"
FAST_MODERNBERT = (
    f"load_path={MODERNBERT_START} {C}.pre_norm=true {C}.use_bias=false {C}.type_vocab_size=0 "
    f"{C}.layer_windows=[0,64,64] {C}.rope_theta=160000 {C}.local_rope_theta=10000 {C}.alibi_slopes=[] "
    f"{C}.layer_norm_eps=1e-5 {C}.classifier_pooling=mean {C}.classifier_transform=true"
)
PEERS = {"mosaic": MOSAIC, "bert": BERT, "modernbert": MODERNBERT}

SHORT = "max_duration=130ba"
# The ALiBi variant has ALiBi, mixing and segment embeddings in place of windows. The training was chosen on it.
ALIBI = (
    f"encoder-tiny {C}.type_vocab_size=2 {C}.alibi_slopes=[0.5,0.02] {C}.layer_windows=[0] {C}.local_rope_theta=null "
    f"{C}.neighbour_mixing=true"
)
RANDOM_EMBEDDINGS = f"{ALIBI} cooccurrence_embeddings=false optimizer.embedding_lr_scale=4"
INPUT_MIXING = f"{RANDOM_EMBEDDINGS} {C}.input_mixing=true {C}.neighbour_mixing=false"
FOUR_HEADS = f"{RANDOM_EMBEDDINGS} {C}.num_attention_heads=4 {C}.input_mixing=true"
# The ablations start from a plainer model, with the peers' feed-forward width, masking rate and full softmax.
PLAIN = (
    f"{FOUR_HEADS} {C}.intermediate_size=512 {C}.initializer_range=0.05 sampled_softmax_until=null causal_until=0.3dur "
    "mlm_probability=0.3 final_mlm_probability=null optimizer.lr=8e-3 optimizer.momentum=0.85 "
    "scheduler.t_warmup=0.05dur scheduler.t_decay=0.5dur"
)
ENCODER = f"{PLAIN} {SHORT}"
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


def _stated(sizes: dict[str, int]) -> str:
    return " ".join(f"{C}.{name}={size}" for name, size in sizes.items())


# These are 30 million tokens. The feed-forward layer is 1.5 times as wide as the model, as in the published ModernBERT.
LARGE_SIZES = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 384}
LARGE = f"max_duration=7400ba {_stated(LARGE_SIZES)}"
LARGE_ENCODER = (
    f"{LARGE} {C}.input_mixing=true {C}.initializer_range=0.022 optimizer.lr=5e-3 optimizer.weight_decay=1.5e-4"
)

AS_BASE = f"encoder-base {_stated(LARGE_SIZES)} {C}.num_hidden_layers=4 max_duration=300ba global_train_batch_size=16"

# These are one pass over the corpus at base size, on a GPU. ModernBERT-base is deeper, with as many weights.
BASE = (
    "device=gpu max_duration=1000ba global_train_batch_size=256 device_train_microbatch_size=256 save_interval=0ba "
    "algorithms.gradient_clipping.clipping_threshold=1"
)
BASE_MODERNBERT_SIZES = {"num_hidden_layers": 22, "hidden_size": 768, "intermediate_size": 1152}
BASE_MODELS = {
    "encoder": f"encoder-base {BASE}",
    "mosaic": f"mosaic-bert-base-fast {BASE}",
    "bert": f"mosaic-bert-base-fast {BASE} model.name=hf_bert model.sparse_head=true",
    "modernbert": f"mosaic-bert-base-fast {BASE} {FAST_MODERNBERT} {_stated(BASE_MODERNBERT_SIZES)}",
}
BASE_RATES = {
    "encoder": ("2.5e-3", "5e-3", "1e-2"),  # Its recipe scales these to 1e-3, 2e-3 and 4e-3.
    "mosaic": ("5e-4", "1e-3", "2e-3"),
    "bert": ("5e-4", "1e-3", "2e-3"),
    "modernbert": ("1e-3", "2e-3", "4e-3"),
}

TRIALS = {
    **{f"peer-{name}": f"{words} max_duration=3200ba optimizer.lr=5e-3" for name, words in PEERS.items()},
    **{f"encoder-200-seed{seed}": f"encoder-tiny max_duration=200ba seed={seed}" for seed in SEEDS},
    **{f"encoder-1700-seed{seed}": f"encoder-tiny seed={seed}" for seed in SEEDS},
    **{f"alibi-{steps}-seed{n}": f"{ALIBI} max_duration={steps}ba seed={n}" for steps in (200, 1700) for n in SEEDS},
    **{f"embedding-rate-{scale}": f"{AS_BASE} optimizer.embedding_lr_scale={scale}" for scale in (1, 2, 4)},
    **{f"random-embeddings-200-seed{n}": f"{RANDOM_EMBEDDINGS} max_duration=200ba seed={n}" for n in SEEDS},
    "random-embeddings-1710": f"{RANDOM_EMBEDDINGS} max_duration=1710ba",
    **{f"random-embeddings-2400-seed{n}": f"{RANDOM_EMBEDDINGS} max_duration=2400ba seed={n}" for n in SEEDS},
    **{f"input-mixing-seed{seed}": f"{INPUT_MIXING} max_duration=2100ba seed={seed}" for seed in SEEDS},
    "input-mixing-7400": f"{INPUT_MIXING} max_duration=7400ba",
    "plain-130": ENCODER,
    "plain-900": f"{PLAIN} max_duration=900ba",
    **{f"lr-{name}-{lr}": f"{words} {SHORT} optimizer.lr={lr}" for name, words in PEERS.items() for lr in RATES},
    **{f"lr-plain-{lr}": f"{ENCODER} optimizer.lr={lr}" for lr in RATES},
    **{f"ablation-{name}": f"{ENCODER} {words}" for name, words in ABLATIONS.items()},
    **{f"width-{n}-{lr}": f"{ENCODER} {_at_width(n)} optimizer.lr={lr}" for n in (256, 512) for lr in RATES},
    "large-encoder": f"{RANDOM_EMBEDDINGS} {LARGE_ENCODER}",
    **{
        f"large-counted-{steps}": f"{ALIBI} {LARGE_ENCODER} max_duration={steps}ba scheduler.t_warmup=148ba"
        for steps in (5000, 11000)
    },
    "large-modernbert": f"mosaic-bert-small-fast {FAST_MODERNBERT} {LARGE} optimizer.lr=4e-3",
    **{
        f"base-lr-{name}-{lr}": f"{words} max_duration=200ba optimizer.lr={lr}"
        for name, words in BASE_MODELS.items()
        for lr in BASE_RATES[name]
    },
    **{f"base-{name}": words for name, words in BASE_MODELS.items()},
    **{f"base-encoder-{steps}": f"{BASE_MODELS['encoder']} max_duration={steps}ba" for steps in (60, 300)},
}


def modernbert_settings(trial: str) -> dict[str, float]:
    """Returns the config of the ModernBERT whose untrained weights a trial starts from."""
    if trial.startswith("base-"):
        return {**BASE_MODERNBERT_SIZES}
    return {"num_hidden_layers": 4, **LARGE_SIZES, "initializer_range": 0.055}
