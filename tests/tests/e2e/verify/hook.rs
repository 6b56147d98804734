//! `deploy/node/hook.py`, on made-up nodes whose programs only say how they were started.

use std::fs;
use std::path::PathBuf;

use crynux_tests::{Launch, launcher, windows_text, workspace, write_program};
use tempfile::TempDir;

const NODE_URL: &str = "ws://127.0.0.1:7412/manager/v1/worker/";
const FROZEN: &str = "crynux_worker_process/crynux_worker_process";
/// Runs the delegate as the real one does.
const LAUNCHER: &str = r#"#!/bin/sh
[ "$1" != setup ] || exec "${0%/*}/crynux-rank"
[ "$6" != --typo ] || { echo "error: unexpected argument '$6'" >&2; exit 2; }
[ "$1" != node ] || [ -n "$cw_node_url" ] || { echo "error: cw_node_url is not set" >&2; exit 1; }
echo "ours $1 $6 [$GPT_EXECUTOR,$GPT_TP_FALLBACK,$NCCL_P2P_DISABLE]"
cw_node_url=ws://127.0.0.1:1/other/ exec sh -c "$3"
"#;
/// Stands in for `scripts/crynux-launch`, and builds by copying the node's `ours`.
const BUILD: &str = r#"#!/bin/sh
cd "${0%/*}/.."
echo "$*$CRYNUX_LAUNCH_LIBTORCH" | tee -a builds
[ -z "$BROKEN" ] || { echo "c++: install g++" >&2; exit 1; }
mkdir -p target/release && cp ../*node/ours/* target/release
"#;

struct Node {
    folder: PathBuf,
    /// What the node runs.
    worker: Vec<PathBuf>,
    root: TempDir,
}

impl Node {
    fn new(worker: &[&str]) -> Self {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("Zoë's $node");
        write_program(&folder.join("ours/crynux-launch"), LAUNCHER);
        write_program(&folder.join("ours/crynux-rank"), "#!/bin/sh");
        Self { worker: worker.iter().map(|name| folder.join(name)).collect(), folder, root }
    }

    fn source() -> Self {
        let node = Self::new(&["worker/venv/bin/python", "worker/crynux_worker_process.py"]);
        let venv = Launch::of("python3").args(["-m", "venv", "--without-pip"]);
        venv.arg(node.folder.join("worker/venv")).succeeds();
        fs::write(&node.worker[1], "print('stock 1')").unwrap();
        node
    }

    fn frozen() -> Self {
        let node = Self::new(&[FROZEN]);
        write_program(&node.worker[0], "#!/bin/sh\necho stock 1");
        node
    }

    fn hook(&self, action: &str) -> Launch {
        let hook = Launch::of(workspace().join("deploy/node/hook.py"));
        hook.option("--launcher", self.folder.join("ours/crynux-launch"))
            .option(action, &self.folder)
    }

    /// A copy of the hook in a checkout of its own, with no `--launcher`.
    fn hook_in_checkout(&self, action: &str) -> Launch {
        let hook = self.checkout().join("deploy/node/hook.py");
        if !hook.exists() {
            let source = fs::read_to_string(workspace().join("deploy/node/hook.py")).unwrap();
            write_program(&hook, &source);
            write_program(&self.checkout().join("scripts/crynux-launch"), BUILD);
        }
        Launch::of(hook).env("CARGO_TARGET_DIR", "").option(action, &self.folder)
    }

    fn checkout(&self) -> PathBuf {
        self.root.path().join("checkout")
    }

    fn packages(&self) -> PathBuf {
        let mut pythons = fs::read_dir(self.folder.join("worker/venv/lib")).unwrap();
        pythons.next().unwrap().unwrap().path().join("site-packages")
    }

    fn start_worker(&self) -> String {
        Launch::of("env").args(&self.worker).env("cw_node_url", NODE_URL).succeeds()
    }

    fn contents(&self) -> String {
        let script = r#"find "$0" -type f -exec sha256sum {} + | sort"#;
        Launch::of("sh").option("-c", script).arg(&self.folder).succeeds()
    }
}

#[test]
fn the_hook_starts_us_with_stock_as_the_delegate_and_leaves_no_trace() {
    for node in [Node::source(), Node::frozen()] {
        let before = node.contents();
        node.hook("install").arg("--unverified").succeeds();
        // Other options replace the earlier ones, and none keep them.
        for (options, said) in [(&["--offline"][..], "were: --unverified"), (&[], "are: --offline")]
        {
            assert!(node.hook("install").args(options).succeeds().contains(said));
            assert_eq!(node.start_worker(), "ours node --offline [,,]\nstock 1\n");
        }
        assert!(node.hook("status").succeeds().contains("runs crynux-launch"));
        for _ in 0..2 {
            assert!(node.hook("remove").succeeds().contains("runs the stock worker"));
            assert_eq!(node.start_worker(), "stock 1\n");
        }
        assert_eq!(node.contents(), before);
    }
}

#[test]
fn a_checkout_builds_for_the_nodes_torch_and_a_failed_build_changes_nothing() {
    for (node, version) in [(Node::source(), None), (Node::frozen(), Some("2.12.0"))] {
        let before = node.contents();
        let broken = node.hook_in_checkout("install").env("BROKEN", "1").finish();
        assert!(!broken.status.success());
        assert!(broken.stderr.contains("g++\nerror: the build failed"), "{}", broken.stderr);
        assert_eq!(node.contents(), before);

        let verify = node.hook_in_checkout("verify").env("CRYNUX_LAUNCH_LIBTORCH", "2.11.0");
        assert_eq!(verify.succeeds(), "ours verify  [,device_map,]\nstock 1\n");
        node.hook_in_checkout("install").succeeds();
        assert_eq!(node.start_worker(), "ours node  [,,]\nstock 1\n");
        node.hook_in_checkout("remove").succeeds();
        let folder = node.folder.canonicalize().unwrap();
        let build = format!("setup --torch {}\n", version.unwrap_or(folder.to_str().unwrap()));
        assert_eq!(fs::read_to_string(node.checkout().join("builds")).unwrap(), build.repeat(3));

        // As in the Docker image.
        fs::remove_dir_all(node.checkout().join("scripts")).unwrap();
        node.hook_in_checkout("install").succeeds();
        assert_eq!(node.start_worker(), "ours node  [,,]\nstock 1\n");
    }
}

#[test]
fn removing_deletes_the_kept_prompts_and_keeps_the_records() {
    let node = Node::frozen();
    let state = node.folder.join("crynux-launch");
    fs::create_dir_all(state.join("replays")).unwrap();
    fs::write(state.join("replays/task.json"), "a prompt").unwrap();
    fs::write(state.join("verified.json"), "passes").unwrap();
    node.hook("install").succeeds();
    assert!(state.join("replays/task.json").exists());
    node.hook("remove").succeeds();
    assert!(!state.join("replays").exists());
    assert_eq!(fs::read_to_string(state.join("verified.json")).unwrap(), "passes");
}

#[test]
fn status_names_what_an_upgrade_has_broken() {
    let node = Node::source();
    let set_torch = |version: &str| {
        let source = format!("__version__ = '{version}'\n");
        write_program(&node.packages().join("torch/version.py"), &source);
    };
    let warning = || node.hook("status").succeeds().lines().skip(1).collect::<String>();
    set_torch("2.12.0+cu130");
    node.hook("install").succeeds();
    set_torch("2.13.0+cu130");
    assert!(warning().ends_with("torch was 2.12.0+cu130, and is now 2.13.0+cu130"));
    node.hook("install").succeeds();
    assert_eq!(warning(), "");

    let rank = node.folder.join("ours/crynux-rank");
    write_program(&rank, "#!/bin/sh\necho undefined symbol >&2; exit 127");
    assert!(warning().ends_with("run install again: undefined symbol"));
    fs::remove_file(&rank).unwrap();
    assert!(warning().ends_with("ours/crynux-rank"));
}

#[test]
fn a_hook_under_the_released_name_is_found_replaced_and_removed() {
    let node = Node::source();
    let released = node.packages().join("crynux_launch.pth");
    for action in ["install", "remove"] {
        fs::write(&released, "# Written by crynux-launch's deploy/node/hook.py\n").unwrap();
        assert!(node.hook("status").succeeds().contains("runs crynux-launch"));
        node.hook(action).succeeds();
        assert!(!released.exists());
    }
}

#[test]
fn the_docker_images_own_pth_file_runs_only_in_the_delegate() {
    let node = Node::source();
    let preload = "import os; os.environ['NCCL_P2P_DISABLE'] = 'preloaded'\n";
    fs::write(node.packages().join("crynux_gptqmodel_marlin.pth"), preload).unwrap();
    fs::write(&node.worker[1], "import os; print(os.environ['NCCL_P2P_DISABLE'])").unwrap();
    node.hook("install").succeeds();
    assert_eq!(node.start_worker(), "ours node  [,,]\npreloaded\n");
}

#[test]
fn verify_puts_the_workers_own_programs_first_on_its_path() {
    let node = Node::source();
    fs::write(&node.worker[1], "import os; print(os.environ['PATH'].split(':')[0])").unwrap();
    assert!(node.hook("verify").succeeds().ends_with("$node/worker/venv/bin\n"));
}

#[test]
fn a_page_beyond_loopback_is_installed_only_with_a_key_that_the_node_has() {
    let node = Node::frozen();
    let install = || {
        let hook = Launch::of(workspace().join("deploy/node/hook.py"));
        let hook = hook.option("--launcher", launcher()).option("install", &node.folder);
        hook.option("--listen", "0.0.0.0:0")
    };
    install().env("CRYNUX_LAUNCH_API_KEY", "this shell's").fails_with(&["--api-key"]);
    fs::write(node.folder.join("key"), "sesame\n").unwrap();
    install().option("--api-key-file", "key").succeeds();
    fs::create_dir(node.folder.join("config")).unwrap();
    fs::write(node.folder.join("config/.env"), "WORKER_CRYNUX_LAUNCH_API_KEY=sesame\n").unwrap();
    install().succeeds();
}

#[test]
fn options_that_the_launcher_refuses_are_never_installed() {
    let node = Node::frozen();
    let before = node.contents();
    node.hook("install").arg("--typo").fails_with(&["--typo"]);
    assert_eq!(node.contents(), before);
}

#[test]
fn without_the_launcher_the_stock_worker_starts() {
    for node in [Node::source(), Node::frozen()] {
        node.hook("install").succeeds();
        fs::remove_dir_all(node.folder.join("ours")).unwrap();
        assert_eq!(node.start_worker(), "stock 1\n");
        node.hook("install").fails_with(&["crynux-launch setup"]);
    }
}

#[test]
fn an_upgraded_frozen_worker_is_never_replaced_by_the_old_one() {
    for actions in [&["remove"][..], &["install", "remove"]] {
        let node = Node::frozen();
        node.hook("install").succeeds();
        write_program(&node.worker[0], "#!/bin/sh\necho stock 2");
        for action in actions {
            node.hook(action).succeeds();
            assert!(node.start_worker().ends_with("stock 2\n"));
        }
    }
}

#[test]
fn verify_gets_the_nodes_settings_with_or_without_the_hook() {
    for node in [Node::source(), Node::frozen()] {
        let config = node.folder.join("config");
        fs::create_dir(&config).unwrap();
        let variables = "WORKER_GPT_EXECUTOR='classic'\nWORKER_NCCL_P2P_DISABLE=1 # slow\n";
        fs::write(config.join(".env"), windows_text(variables)).unwrap();
        fs::write(config.join("config.yml"), "task_config:\n  tp_fallback: reduce_gpus\n").unwrap();
        for _ in 0..2 {
            let said = node.hook("verify").arg("--json").succeeds();
            assert_eq!(said, "ours verify --json [classic,reduce_gpus,1]\nstock 1\n");
            node.hook("install").succeeds();
        }
    }
}

#[test]
fn a_folder_without_a_node_is_refused() {
    Node::new(&[]).hook("install").fails_with(&["the folder that the node runs in"]);
}
