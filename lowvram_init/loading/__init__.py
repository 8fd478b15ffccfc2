"""Carrying out a plan: reading, quantizing, exports, the cache and the summary."""
