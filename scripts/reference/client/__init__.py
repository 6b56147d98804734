"""The official OpenAI client as the judge of `serve`."""
