"""How work is traced, batched, compiled and kept within memory. It knows nothing of models."""
