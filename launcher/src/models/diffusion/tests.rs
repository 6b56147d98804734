//! Pipelines as they lie on disk.
