//! What `exec` does with those of torchrun's options that it has no use for.

use super::dialect::{Dialect, Value};

pub const DIALECT: Dialect = Dialect {
    command: "exec",
    // torchrun takes any unique prefix of an option, and these two are common in scripts.
    renamed: &[("--nproc", "--nproc-per-node"), ("--nnode", "--nnodes")],
    translated: &[],
    ignored: &[
        ("--monitor-interval", Value::Required, "a rank's exit is seen at once"),
        ("--start-method", Value::Required, "every rank is a new process"),
        ("-t --tee", Value::Required, "output is shown with its rank, and no log file is written"),
    ],
    refused: &[
        (
            "--log-dir -r --redirects --logs-specs --duplicate-stdout-filters \
             --duplicate-stderr-filters",
            "redirect the launcher's output, in which every line names its rank",
        ),
        ("--rdzv-conf", "--rendezvous-timeout sets how long machines wait for each other"),
        ("--local-addr", "name machine 0 with --master-addr; the others need no address"),
        ("--run-path", "leave it out, and the script runs in a Python of its own"),
        ("--numa-binding", "leave it out; every rank is pinned to its GPU's NUMA node"),
        ("--signals-to-handle", "SIGTERM, SIGINT and SIGHUP are forwarded, and no others"),
        ("--virtual-local-rank", "have the script use the GPU that LOCAL_RANK names"),
        ("--event-log-handler", "failures and restarts are logged on stderr"),
    ],
    conflicts: &[
        ("nproc_per_node", "ranks"),
        ("master_addr", "rendezvous"),
        ("rdzv_endpoint", "rendezvous"),
    ],
};
