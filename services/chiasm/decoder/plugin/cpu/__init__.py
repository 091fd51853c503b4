"""The CPU operators that vLLM's official wheel lacks, in plain torch. `platform` installs them."""
