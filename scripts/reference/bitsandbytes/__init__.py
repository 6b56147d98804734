"""Stock 3.8.0's quantised tasks, which transformers runs with bitsandbytes."""
