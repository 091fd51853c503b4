"""SmolVLM and SmolVLM2: square tiles, a SigLIP tower and a Llama decoder."""

from chiasm.models.smolvlm.family import load
from chiasm.models.smolvlm.tiny import tiny_smolvlm

__all__ = ["load", "tiny_smolvlm"]
