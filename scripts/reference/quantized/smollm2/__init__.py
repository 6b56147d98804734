"""SmolLM2-135M in every format, written and read by the formats' own packages."""
