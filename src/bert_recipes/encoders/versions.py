"""What has another name or place in transformers 4, of the locked stack, and transformers 5, of the latest."""

import torch
import transformers

IS_VERSION_5 = not transformers.__version__.startswith("4.")

if IS_VERSION_5:
    from transformers.initialization import no_init_weights
else:
    from transformers.modeling_utils import no_init_weights

IN_FP32 = {"dtype" if IS_VERSION_5 else "torch_dtype": torch.float32}  # For `from_config` and `from_pretrained`.
LATEST_STACK = "the latest stack, with transformers 5: run `make install STACK=latest`"
LOCKED_STACK = "the older, locked stack, with transformers 4: run `make install STACK=locked`"

__all__ = ["IN_FP32", "IS_VERSION_5", "LATEST_STACK", "LOCKED_STACK", "no_init_weights"]
