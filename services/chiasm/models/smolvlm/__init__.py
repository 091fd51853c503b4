"""SmolVLM and SmolVLM2: square tiles, a SigLIP tower and a Llama decoder."""

from chiasm.models.smolvlm.family import load

__all__ = ["load"]
