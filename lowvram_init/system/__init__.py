"""The card, host memory, logging, profiling, sizes and scoped patches."""
