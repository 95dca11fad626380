"""Lists the GPUs of SageMaker's usual instance types."""

# Each family has one kind of GPU. The sizes that are not listed have a single one.
_FAMILIES = {
    "g4dn": ("t4", {"12xlarge": 4}),
    "p3": ("v100-16gb", {"8xlarge": 4, "16xlarge": 8}),
    "p3dn": ("v100-32gb", {"24xlarge": 8}),
    "g5": ("a10g", {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}),
    "g6": ("l4", {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}),
    "p4d": ("a100-40gb", {"24xlarge": 8}),
    "p4de": ("a100-80gb", {"24xlarge": 8}),
    "p5": ("h100", {"48xlarge": 8}),
    "p5e": ("h200", {"48xlarge": 8}),
    "p5en": ("h200", {"48xlarge": 8}),
    "p6-b200": ("b200", {"48xlarge": 8}),
}
_BLACKWELL = ("ml.p6", "ml.g7")
_VOLTA = "ml.p3"


def only_stack_for(instance_type: str) -> str | None:
    """Returns the stack that has kernels for the instance's GPUs, if the other has none."""
    return "latest" if instance_type.startswith(_BLACKWELL) else "locked" if instance_type.startswith(_VOLTA) else None


def gpus_of(instance_type: str) -> tuple[str, int] | None:
    """Returns the key in `GPUS` and the number of the instance's GPUs, or None for an unknown family."""
    family, _, size = instance_type.removeprefix("ml.").partition(".")
    if family not in _FAMILIES:
        return None
    name, counts = _FAMILIES[family]
    return name, counts.get(size, 1)
