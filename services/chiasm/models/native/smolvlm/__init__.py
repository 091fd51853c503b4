"""SmolVLM and SmolVLM2: square tiles, a SigLIP tower and a Llama decoder."""
