"""Bring weights to the card when they run, and move them off it when a request needs the room."""
