//! The short options that `chat` shares with `serve`.

use super::dialect::Dialect;

pub const DIALECT: Dialect = Dialect {
    command: "chat",
    renamed: &[
        ("-tp", "--tensor-parallel-size"),
        ("-pp", "--pipeline-parallel-size"),
        ("-c --ctx-size", "--max-model-len"),
        ("-m -hf -hfr --hf-repo", "--model"),
        (
            "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
            "--draft",
        ),
    ],
    translated: &[],
    ignored: &[],
    refused: &[],
    conflicts: &[
        ("max_model_len", "context"),
        ("tensor_parallel_size", "ranks"),
        ("tensor_parallel_size", "mode"),
        ("pipeline_parallel_size", "ranks"),
        ("pipeline_parallel_size", "mode"),
    ],
};
