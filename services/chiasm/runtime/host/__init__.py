"""The machine that a process runs on: its cores, memory, ports, GPUs and installed packages."""
