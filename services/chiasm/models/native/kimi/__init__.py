"""Kimi-VL and Kimi-K2.5: MoonViT at native resolution, and a DeepSeek-V3 decoder."""
