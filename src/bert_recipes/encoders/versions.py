"""What has another name or place in transformers 4, of the locked stack, and transformers 5, of the latest."""

import torch
import transformers

IS_VERSION_5 = not transformers.__version__.startswith("4.")

if IS_VERSION_5:
    from transformers.initialization import no_init_weights
else:
    from transformers.modeling_utils import no_init_weights

IN_FP32 = {"dtype" if IS_VERSION_5 else "torch_dtype": torch.float32}  # For `from_config` and `from_pretrained`.

__all__ = ["IN_FP32", "IS_VERSION_5", "no_init_weights"]
