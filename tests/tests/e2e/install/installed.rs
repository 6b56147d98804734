//! A launcher away from its checkout. The rank is the one under test, and no compiler runs.

use std::fs;
use std::path::{Path, PathBuf};

use crynux_launch::crynux::verify::Libtorch;
use crynux_tests::{Launch, Tiny, build_id, launcher, rank_program, workspace};
use tempfile::TempDir;

/// It has the real cargo check the unpacked workspace, and then brings a finished rank.
const CARGO: &str = r#"#!/bin/sh -e
[ "$1" = build ] || exec "$REAL_CARGO" "$@"
echo "$CRYNUX_RANK_RELOCATABLE $2 $3 $4 $5" >>"$JOURNAL"
"$REAL_CARGO" tree --package "$4" --locked --offline
diff -r worker/src "$WORKSPACE/worker/src" --exclude='.*' --exclude='*~'
eval "$MEANWHILE"
install -D "$RANK" "$7/release/crynux-rank"
"#;

struct Prefix(TempDir);

fn libtorch() -> Libtorch {
    Libtorch::loaded_by(&rank_program()).unwrap()
}

impl Prefix {
    fn new() -> Self {
        let prefix = Self(tempfile::tempdir().unwrap());
        prefix.put("bin/crynux-launch", &launcher());
        prefix.write("tools/cargo", CARGO);
        prefix
    }

    fn of_archive(libtorch_version: &str) -> Self {
        let prefix = Self::new();
        prefix.put("libexec/crynux-launch/crynux-rank", &rank_program());
        prefix.write("libexec/crynux-launch/libtorch-version", libtorch_version);
        prefix.write("tools/cargo", "#!/bin/sh\nexit 127");
        prefix
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("Zoë's $prefix").join(name)
    }

    /// By another process: a thread that forks while we write would keep the program busy.
    fn put(&self, name: &str, program: &Path) {
        Launch::of("install").arg("-D").arg(program).arg(self.path(name)).succeeds();
    }

    fn write(&self, name: &str, text: &str) {
        let draft = self.0.path().join("draft");
        fs::write(&draft, text).unwrap();
        self.put(name, &draft);
    }

    fn launch(&self, command: &str) -> Launch {
        let path = format!("{}:{}", self.path("tools").display(), std::env::var("PATH").unwrap());
        let launch = Launch::of(self.path("bin/crynux-launch")).arg(command).env("PATH", path);
        launch
            .env("CRYNUX_LAUNCH_HOME", self.path("cache"))
            .env("CARGO_TARGET_DIR", self.path("target"))
            .env("REAL_CARGO", env!("CARGO"))
            .env("WORKSPACE", workspace())
            .env("RANK", rank_program())
            .env("JOURNAL", self.path("journal"))
    }

    fn setup(&self) -> Launch {
        self.launch("setup").option("--torch", libtorch().folder().unwrap())
    }

    fn run(&self) -> Launch {
        let launch = self.launch("run").on_cpu(1).option("--model", Tiny::get().model("llama"));
        launch.args(["--prompt", "Hi", "--max-new-tokens", "2"])
    }

    fn rank_folder(&self) -> PathBuf {
        self.path(&format!("cache/rank-{}", build_id()))
    }

    fn builds(&self) -> String {
        fs::read_to_string(self.path("journal")).unwrap_or_default()
    }
}

fn own_version() -> String {
    libtorch().version().split('+').next().unwrap().into()
}

#[track_caller]
fn assert_refused(setup: Launch, reason: &str) {
    let failed = setup.finish();
    assert!(failed.status.code() == Some(1) && failed.stderr.contains(reason), "{failed:?}");
}

#[test]
fn setup_builds_the_rank_once_from_the_sources_that_the_launcher_carries() {
    let prefix = Prefix::new();
    prefix.run().fails_with(&["crynux-rank", "run `crynux-launch setup`"]);
    let both = [prefix.setup().start(), prefix.setup().start()].map(|setup| setup.finish());
    assert!(both.iter().all(|setup| setup.status.success()), "{both:?}");
    prefix.run().succeeds();
    assert_eq!(prefix.launch("setup").succeeds(), both[0].stdout);
    assert_eq!(prefix.builds(), "1 --release --package crynux-rank --locked\n");
    assert!(!prefix.rank_folder().with_extension("partial").exists());
}

#[test]
fn a_build_that_fails_or_is_interrupted_leaves_no_rank_and_no_process() {
    let prefix = Prefix::new();
    assert_refused(prefix.setup().env("MEANWHILE", "echo no room; exit 101"), "no room");
    let mut setup = prefix.setup().env("MEANWHILE", "echo compiling; sleep 600").start();
    setup.wait_until(|setup| setup.stderr().contains("compiling"));
    setup.process().signal(libc::SIGTERM);
    assert_eq!(setup.finish().status.code(), Some(128 + libc::SIGTERM));
    assert!(!prefix.rank_folder().exists());
    prefix.setup().succeeds();
}

#[test]
fn the_archive_needs_no_cargo() {
    let prefix = Prefix::of_archive(&own_version());
    prefix.setup().succeeds();
    let linked = prefix.rank_folder().join("libtorch").canonicalize().unwrap();
    assert_eq!(linked, libtorch().folder().unwrap().canonicalize().unwrap());
    prefix.run().succeeds();
}

#[test]
fn the_archives_rank_is_given_no_other_libtorch_and_no_other_launcher() {
    assert_refused(Prefix::of_archive("2.9.0").setup(), "is for libtorch 2.9.0");
    let prefix = Prefix::of_archive(&own_version());
    prefix.write("libexec/crynux-launch/crynux-rank", "#!/bin/sh\necho 'rank 0.1.0 (build 00)'");
    assert_refused(
        prefix.setup(),
        &format!("(build 00), but the launcher is of build {}", build_id()),
    );
    assert!(!prefix.rank_folder().exists());
}

#[test]
fn a_rank_refuses_a_launcher_of_another_build() {
    let prefix = Prefix::new();
    prefix.write("bin/crynux-rank", "#!/bin/sh\nCRYNUX_RANK_BUILD=00 exec \"$RANK\" \"$@\"");
    prefix
        .run()
        .fails_with(&[&format!("is of build {}, but the launcher of build 00", build_id())]);
}

#[test]
fn a_rank_that_has_lost_its_libtorch_is_reported_with_the_remedy() {
    let prefix = Prefix::new();
    let loader = "error while loading shared libraries: libtorch_cpu.so: cannot open";
    prefix.write("bin/crynux-rank", &format!("#!/bin/sh\necho {loader} >&2; exit 127"));
    prefix.run().fails_with(&["libtorch_cpu.so", "run `crynux-launch setup`"]);
}
