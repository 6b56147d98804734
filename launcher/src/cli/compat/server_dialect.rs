//! What `serve` does with the options of `vllm serve` and `llama-server`.

use super::dialect::{Dialect, Value};
use super::replica_options::parse_tokens;

const ALWAYS_ON: &str = "that is always on";
const HOST_EXPERTS: &str =
    "experts that do not fit the GPUs go to host memory by themselves, up to --host-memory";

pub const DIALECT: Dialect = Dialect {
    command: "serve",
    renamed: &[
        ("-tp", "--tensor-parallel-size"),
        ("-pp", "--pipeline-parallel-size"),
        ("-dp", "--data-parallel-size"),
        ("-c --ctx-size", "--max-model-len"),
        ("-m -hf -hfr --hf-repo", "--model"),
        (
            "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
            "--draft",
        ),
        ("-sc", "--speculative-config"),
        ("-t", "--threads"),
        ("-a --alias", "--served-model-name"),
        ("--device-ids", "--gpus"),
        ("--download-dir", "--cache-dir"),
        ("--kv-cache-dtype", "--kv-cache"),
        ("--max-num-batched-tokens -ub --ubatch-size", "--chunk-tokens"),
        ("--no-enable-prefix-caching --no-cache-prompt", "--no-prefix-cache"),
    ],
    translated: &[
        ("--kv-cache", |it| Some(if it == "fp8_e4m3" { "fp8" } else { it }.into())),
        ("--chunk-tokens", |it| Some(parse_tokens(it).map_or(it.into(), |it| it.to_string()))),
        ("--threads", |it| (it != "-1").then(|| it.into())),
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
            "-ngl --gpu-layers --n-gpu-layers -ngld --gpu-layers-draft --n-gpu-layers-draft \
             --spec-draft-ngl",
            Value::Required,
            "every layer runs on the GPUs, or with --device cpu on the CPU",
        ),
        (
            "-fa --flash-attn",
            Value::OneOf(&["on", "off", "auto"]),
            "there is no choice of attention kernel",
        ),
        ("--mmap --no-mmap --mlock", Value::None, "there is no choice of how weights are read"),
        ("-ep --enable-expert-parallel", Value::None, "the plan decides how experts are split"),
        (
            "--draft-max --draft-n --spec-draft-n-max --draft-min --draft-n-min --spec-draft-n-min \
             --draft-p-min --spec-draft-p-min --num-speculative-tokens",
            Value::Required,
            "each task gets as many drafts as save time, unless --speculate gives a number",
        ),
        ("-cd --ctx-size-draft", Value::Required, "the draft model has the model's context"),
        ("-cmoe --cpu-moe", Value::None, HOST_EXPERTS),
        ("-ncmoe --n-cpu-moe --cpu-offload-gb", Value::Required, HOST_EXPERTS),
        ("--swap-space", Value::Required, "the KV cache is never swapped out"),
        (
            "--disable-log-requests --no-enable-log-requests --disable-log-stats",
            Value::None,
            "prompts are never logged, and --log sets how much else is",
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
        (
            "-ctkd -ctvd --cache-type-k-draft --cache-type-v-draft --spec-draft-type-k \
             --spec-draft-type-v",
            "--kv-cache fp8 applies to the draft model too",
        ),
        ("-b --batch-size", "use --chunk-tokens"),
        ("-n --predict --n-predict", "use --max-output-tokens"),
        ("-sm --split-mode", "use --mode tensor-parallel or --mode device-map"),
        ("-ts --tensor-split -mg --main-gpu", "the split is planned; choose GPUs with --gpus"),
        ("-hff --hf-file", "name the file in the model, as in owner/repo:FILE.gguf"),
        ("-hft --hf-token", "set HF_TOKEN"),
        ("--allowed-origins --cors-origins", "give --allow-origin for each origin"),
        ("--master-addr --master-port", "use --rendezvous HOST:PORT"),
        ("--tokenizer", "the model's own tokenizer is always used"),
        ("--limit-mm-per-prompt", "leave it out; the limit on a request's images is fixed"),
        ("--speculative-model", "use --draft for a draft model; look-up needs no option"),
        (
            "-devd --device-draft --spec-draft-device",
            "leave it out; the plan places the draft model",
        ),
        ("--enforce-eager", "leave it out; CUDA graphs cannot be turned off"),
        (
            "-ot --override-tensor",
            "leave it out; experts that do not fit the GPUs go to host memory by themselves",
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
        ("speculative_config", "draft"),
        ("spec_type", "speculate"),
        ("tensor_parallel_size", "ranks"),
        ("tensor_parallel_size", "mode"),
        ("pipeline_parallel_size", "ranks"),
        ("pipeline_parallel_size", "mode"),
        ("data_parallel_size", "ranks"),
        ("data_parallel_size", "replicas"),
    ],
};
