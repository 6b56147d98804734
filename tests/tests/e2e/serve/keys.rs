//! The API key: when it is needed, where it comes from, and who never sees it.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;

use crynux_tests::stand_in_node::Node;
use crynux_tests::{Launch, Mode, Reply, Served, launcher, windows_text};

use crate::stand_ins::{Rig, assert_exit};

const KEY_VARIABLE: &str = "CRYNUX_LAUNCH_API_KEY";
const KEY: &str = "sesame-4f1d";
const SECRET: (&str, &str) = ("CRYNUX_LAUNCH_SECRET", "sesame for the machines");

fn serve(rig: &Rig) -> Launch {
    rig.with_model(rig.with_stand_ins(Launch::new("serve").on_cpu(1), Mode::DeviceMap))
}

/// Its delegate leaves a journal if it is started.
fn node(rig: &Rig, node: &Node) -> Launch {
    let program = launcher().with_file_name("stand-in-delegate");
    let delegate = format!("exec '{}' '{}'", program.display(), rig.path("").display());
    let log = serde_json::json!({"dir": rig.path("logs"), "filename": "worker.log"});
    (Launch::new("node").on_cpu(1).option("--delegate", delegate))
        .env("cw_worker_role", "inference")
        .env("cw_node_url", node.url())
        .env("cw_pid_file", rig.path("pid"))
        .env("cw_log", log.to_string())
}

/// It listens on every interface, and is asked only through loopback.
fn on_every_interface(launch: Launch) -> Served {
    let mut launch = launch.option("--listen", "0.0.0.0:0").start();
    let port = |log: String| log.split_once("http://0.0.0.0:")?.1.split_once('\n')?.0.parse().ok();
    launch.wait_until(|launch| port(launch.stderr()).is_some());
    let address = (Ipv4Addr::LOCALHOST, port(launch.stderr()).unwrap()).into();
    Served { launch, address, url: format!("http://{address}") }
}

fn get(served: &Served, path: &str, key: &str) -> Reply {
    Reply::from(served.send(
        &format!("GET {path}"),
        &[&format!("Authorization: Bearer {key}")],
        b"",
    ))
}

#[test]
fn beyond_loopback_nothing_starts_without_a_key() {
    let (rig, stand_in) = (Rig::new(&[]), Node::listen());
    for address in ["0.0.0.0:0", "[::]:0", "[::ffff:0.0.0.0]:0"] {
        for launch in [serve(&rig), serve(&rig).env(KEY_VARIABLE, ""), node(&rig, &stand_in)] {
            let finished = launch.option("--listen", address).finish();
            assert_exit(&finished, 2, &[address, "--api-key", "--no-api-key"]);
        }
    }
    assert!(!rig.path("journal").exists() && !rig.path("pid").exists());
    let log = std::fs::read_to_string(rig.path("logs/worker.log")).unwrap();
    assert!(log.contains("--api-key"), "{log}");
}

#[test]
fn no_api_key_serves_anyone_but_never_waives_a_key_that_is_given() {
    let (rig, stand_in) = (Rig::new(&[]), Node::listen());
    for launch in [serve(&rig), node(&rig, &stand_in)] {
        assert_eq!(on_every_interface(launch.arg("--no-api-key")).get("/status").status, 200);
    }
    let served = on_every_interface(serve(&rig).arg("--no-api-key").env(KEY_VARIABLE, KEY));
    assert_eq!([served.get("/status").status, get(&served, "/status", KEY).status], [401, 200]);
}

#[test]
fn a_key_that_no_client_could_send_is_refused_and_never_quoted() {
    let rig = Rig::new(&[]);
    for (key, cause) in [
        (&b" \r\n"[..], "is empty"),
        (b"sesame\nsesame", "more than one line"),
        ("sesame\u{e9}".as_bytes(), "character 7"),
        (b"sesame\x1b", "character 7"),
    ] {
        rig.write("key", key);
        for launch in [
            serve(&rig).option("--api-key", OsStr::from_bytes(key)),
            serve(&rig).env(KEY_VARIABLE, OsStr::from_bytes(key)),
            serve(&rig).option("--api-key-file", rig.path("key")),
        ] {
            let finished = launch.option("--listen", "0").finish();
            assert_exit(&finished, 2, &["--api-key", cause]);
            assert!(!finished.stderr.contains("sesame"), "{}", finished.stderr);
        }
    }
    rig.write("key", "");
    for (option, value, cause) in [
        ("--api-key", "".into(), "is empty"),
        ("--api-key-file", rig.path("key"), "is empty"),
        ("--api-key-file", rig.path("absent"), "No such file"),
    ] {
        let launch = serve(&rig).option("--listen", "0").option(option, value);
        assert_exit(&launch.finish(), 2, &[option, cause]);
    }
}

#[test]
fn a_key_file_is_read_as_people_save_it() {
    let (rig, line) = (Rig::new(&[]), format!("{KEY}\n"));
    let utf16 = windows_text(&line).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [line.clone().into_bytes(), windows_text(&line).into_bytes(), utf16] {
        rig.write("key", saved);
        let served = on_every_interface(serve(&rig).option("--api-key-file", rig.path("key")));
        assert_eq!([KEY, "other"].map(|key| get(&served, "/v1/models", key).status), [200, 401]);
    }
}

#[test]
fn no_child_log_or_page_has_the_key_or_the_secret() {
    let (rig, stand_in) = (Rig::new(&[]), Node::listen());
    let told = |launch: Launch| {
        launch.env(KEY_VARIABLE, KEY).env(SECRET.0, SECRET.1).option("--log", "debug")
    };
    for launch in [serve(&rig), node(&rig, &stand_in)] {
        let mut served = Served::start(told(launch));
        // The journal is written by the child's own program.
        served.launch.wait_until(|_| rig.path("journal").exists());
        let children = served.launch.descendants();
        assert!(!children.is_empty());
        for child in children {
            assert_eq!([KEY_VARIABLE, SECRET.0].map(|name| child.variable(name)), [None, None]);
        }
        let pages = ["/status", "/metrics"].map(|path| get(&served, path, KEY).text());
        let said = pages.concat() + &served.launch.stderr();
        assert!(said.contains("build_info") && !said.contains("sesame"), "{said}");
        drop(served);
        std::fs::remove_file(rig.path("journal")).unwrap();
    }
    let help = told(Launch::new("serve")).arg("--help").succeeds();
    assert!(help.contains(KEY_VARIABLE) && !help.contains("sesame"), "{help}");
    let variables = told(Launch::exec_on_cpu(1)).args(["--", "env"]).succeeds();
    assert!(variables.contains("WORLD_SIZE=1") && !variables.contains("sesame"));
}
