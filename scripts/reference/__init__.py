"""What transformers computes, and how fast, for tests and benchmarks to compare with."""
