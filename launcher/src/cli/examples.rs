//! What each command's `--help` ends with.

pub const FIRST_STEPS: &str = r#"Examples:
  crynux-launch setup
  crynux-launch run --prompt "What is the capital of France?"
  crynux-launch chat
  crynux-launch help run"#;

pub const RUN: &str = r#"Examples:
  # Ask the small default model, on the GPUs or else the CPU
  crynux-launch run --prompt "What is the capital of France?"
  # With a system prompt, and sampled
  crynux-launch run --system "Answer in French." --temperature 0.7 --prompt "Name a bird."
  # Get the same bytes as transformers
  crynux-launch run --model Qwen/Qwen3-8B --numerics reference --seed 7 --prompt "Name a bird."
  # Run a Crynux task into results/0.json, or results/0.png and so on
  crynux-launch run --task task.json --output-dir results"#;

pub const CHAT: &str = r#"Examples:
  # With the small default model; /help lists the commands
  crynux-launch chat
  crynux-launch chat Qwen/Qwen3-8B --system "Answer briefly." --reasoning-effort none
  # Each line of a file is a turn
  cat questions.txt | crynux-launch chat Qwen/Qwen3-8B --temperature 0 > answers.txt"#;

pub const IMAGE: &str = r#"Examples:
  crynux-launch image --model stabilityai/sdxl-turbo --prompt "a lighthouse at dusk"
  # Four images, with more weight on one word
  crynux-launch image --model ./sd15 --prompt "a red++ kite" --images 4 --size 768x512 -o kite.png"#;

pub const NODE: &str = r#"Examples:
  # As a node starts it, with its cw_ variables; deploy/node/hook.py arranges that
  crynux-launch node --delegate "worker/venv/bin/python worker/crynux_worker_process.py""#;

pub const GPUS: &str = "Examples:
  crynux-launch gpus
  crynux-launch gpus --gpus 0,1 --json";

pub const DOCTOR: &str = "Examples:
  crynux-launch doctor
  # Two of the cards, for a script
  crynux-launch doctor --gpus 0,1 --json";

pub const PLAN: &str = "Examples:
  crynux-launch plan --model Qwen/Qwen3-8B
  # See a split on a machine that has no GPU
  crynux-launch plan --device cpu --ranks 3 --json";

pub const EXEC: &str = "Examples:
  crynux-launch exec train.py --epochs 3
  # With torchrun's options
  crynux-launch exec --standalone --nproc_per_node=2 -m trainer.main --epochs 3
  # Any other command
  crynux-launch exec -- ./train.sh
  # Start every rank again after a failure, at most twice
  crynux-launch exec --max-restarts 2 train.py
  # The second of two machines, both with CRYNUX_LAUNCH_SECRET set
  crynux-launch exec --nnodes 2 --node-rank 1 --rendezvous gpu0 train.py";

pub const VERIFY: &str = r#"Examples:
  # Compare the built-in tasks
  crynux-launch verify --model qwen/qwen3-8b --delegate "python crynux_worker_process.py"
  # Compare an image pipeline, by perceptual hash
  crynux-launch verify --model ./sd15 --variant fp16 --delegate "python crynux_worker_process.py"
  # Compare a task of your own
  crynux-launch verify --model qwen/qwen3-8b --delegate "python crynux_worker_process.py" task.json"#;

pub const BENCH: &str = "Examples:
  crynux-launch bench decode --model Qwen/Qwen3-8B
  crynux-launch bench collectives
  crynux-launch bench scaling --model Qwen/Qwen3-8B
  crynux-launch bench serve --clients 64";

pub const BENCH_SERVE: &str = "Examples:
  # Against `crynux-launch serve` on this machine
  crynux-launch bench serve --clients 64 --prompt-tokens 512 --new-tokens 256
  # Long chats that share a system message
  crynux-launch bench serve --clients 4 --turns 5 --prompt-tokens 8000 --system-tokens 2000
  # Another server with OpenAI's API
  crynux-launch bench serve --url http://gpu0:8080 --api-key-file key.txt --json";

pub const BENCH_REPORT: &str = "Examples:
  crynux-launch bench report > report.md
  # A larger shape, in 4 bits
  crynux-launch bench report --model Qwen/Qwen3-32B --quantize int4";

pub const BENCH_COLLECTIVES: &str = "Examples:
  crynux-launch bench collectives
  # The sizes that tensor parallel sends for one token and for a long prompt
  crynux-launch bench collectives --operations all-reduce,all-gather --sizes 8K,32M --json";

pub const BENCH_SCALING: &str = "Examples:
  crynux-launch bench scaling --model Qwen/Qwen3-8B
  # As serve would run it, under load
  crynux-launch bench scaling --model Qwen/Qwen3-8B --numerics invariant --tasks 4
  # Without a GPU
  crynux-launch bench scaling --device cpu --ranks 2 --threads 1 --new-tokens 16";

pub const BENCH_DECODE: &str = "Examples:
  crynux-launch bench decode --model Qwen/Qwen3-8B
  # Sixteen tasks at once
  crynux-launch bench decode --model Qwen/Qwen3-8B --numerics invariant --tasks 16 --json
  # Speculation, with scripted drafts of which 70% are right
  crynux-launch bench decode --model Qwen/Qwen3-8B --numerics invariant --scripted-drafts 0.7";

pub const DOWNLOAD: &str = "Examples:
  crynux-launch download Qwen/Qwen3-8B
  crynux-launch download Qwen/Qwen3-8B --cache-dir /data/models
  crynux-launch download stabilityai/sdxl-turbo --variant fp16
  # A commit, branch or tag other than main
  crynux-launch download Qwen/Qwen3-8B --revision refs/pr/1
  # Move a cached model to the hub's current commit
  crynux-launch download Qwen/Qwen3-8B --update";

pub const SETUP: &str = "Examples:
  # Once after installing or upgrading; the first time, it downloads 2.5 GB
  crynux-launch setup
  # Use the torch that a virtual environment has already
  crynux-launch setup --torch /opt/venv";

pub const COMPLETIONS: &str = "Examples:
  crynux-launch completions bash > ~/.local/share/bash-completion/completions/crynux-launch
  crynux-launch completions fish > ~/.config/fish/completions/crynux-launch.fish
  # Into a folder of zsh's $fpath
  crynux-launch completions zsh > ~/.zfunc/_crynux-launch";
