//! What `serve` does with the options of `vllm serve` and `llama-server`.

use super::dialect::{Dialect, Value};

const ALWAYS_ON: &str = "that is always on";

pub const DIALECT: Dialect = Dialect {
    command: "serve",
    renamed: &[
        ("-tp", "--tensor-parallel-size"),
        ("-pp", "--pipeline-parallel-size"),
        ("-dp", "--data-parallel-size"),
        ("-c --ctx-size", "--max-model-len"),
        ("-m -hf -hfr --hf-repo", "--model"),
        ("-t", "--threads"),
        ("-a --alias", "--served-model-name"),
        ("--device-ids", "--gpus"),
        ("--download-dir", "--cache-dir"),
        ("--kv-cache-dtype", "--kv-cache"),
        ("--max-num-batched-tokens -ub --ubatch-size", "--chunk-tokens"),
        ("--no-enable-prefix-caching --no-cache-prompt", "--no-prefix-cache"),
    ],
    ignored: &[
        ("--enable-auto-tool-choice --jinja --metrics", Value::None, ALWAYS_ON),
        ("--enable-chunked-prefill -cb --cont-batching", Value::None, ALWAYS_ON),
        ("--enable-prefix-caching --cache-prompt", Value::None, "that is the default"),
        (
            "--tool-call-parser --reasoning-parser",
            Value::Required,
            "the model's chat template decides the format",
        ),
        ("--trust-remote-code", Value::None, "a model's own code is never run"),
        (
            "-ngl --gpu-layers --n-gpu-layers",
            Value::Required,
            "every layer runs on the GPUs, or with --device cpu on the CPU",
        ),
        (
            "-fa --flash-attn",
            Value::OneOf(&["on", "off", "auto"]),
            "there is no choice of attention kernel",
        ),
    ],
    refused: &[
        (
            "--gpu-memory-utilization",
            "the KV cache takes the free memory; limit it with --cache-tokens",
        ),
        (
            "--max-num-seqs -np --parallel",
            "up to 128 requests run at once, as they fit; --max-queue limits how many are admitted",
        ),
        (
            "-q --quantization",
            "a quantised checkpoint is recognised, and --quantize int8 or int4 quantises another",
        ),
        ("-ctk -ctv --cache-type-k --cache-type-v", "use --kv-cache fp8"),
        ("-b --batch-size", "use --chunk-tokens"),
        ("-n --predict --n-predict", "use --max-output-tokens"),
        ("-sm --split-mode", "use --mode tensor-parallel or --mode device-map"),
        ("-ts --tensor-split -mg --main-gpu", "the split is planned; choose GPUs with --gpus"),
        ("-hff --hf-file", "name the file in the model, as in owner/repo:FILE.gguf"),
        ("-hft --hf-token", "set HF_TOKEN"),
        ("--allowed-origins --cors-origins", "give --allow-origin for each origin"),
        ("--master-addr --master-port", "use --rendezvous HOST:PORT"),
        ("--enforce-eager", "leave it out; CUDA graphs cannot be turned off"),
        (
            "--cpu-offload-gb -cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor",
            "the whole model must fit on the GPUs; try --quantize int4",
        ),
        (
            "--temp --temperature --top-k --top-p --min-p --seed --override-generation-config",
            "set sampling parameters in each request",
        ),
        ("--chat-template --chat-template-file", "the model's own template is always used"),
        (
            "--chat-template-kwargs --default-chat-template-kwargs",
            "send chat_template_kwargs in each request",
        ),
        (
            "--ssl-keyfile --ssl-certfile --ssl-key-file --ssl-cert-file",
            "put a proxy in front of the server for TLS",
        ),
    ],
    conflicts: &[
        ("model_argument", "models"),
        ("host", "listen"),
        ("port", "listen"),
        ("max_model_len", "context"),
        ("tensor_parallel_size", "ranks"),
        ("tensor_parallel_size", "mode"),
        ("pipeline_parallel_size", "ranks"),
        ("pipeline_parallel_size", "mode"),
        ("data_parallel_size", "ranks"),
        ("data_parallel_size", "replicas"),
    ],
};
