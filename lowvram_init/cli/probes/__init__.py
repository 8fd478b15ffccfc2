"""Probes of memory, speed and image quality."""
