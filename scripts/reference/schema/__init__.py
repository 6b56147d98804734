"""The task schema in pydantic, and near-valid tasks to try it on."""
