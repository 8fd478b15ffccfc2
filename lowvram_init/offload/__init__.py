"""Onload weights when they run, and offload them when a request needs the memory."""
