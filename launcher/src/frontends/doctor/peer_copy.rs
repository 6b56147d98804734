//! Runs `crynux-rank --peer-copy` on a pair of cards, since the launcher opens no CUDA context.

use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use super::facts::PeerCopy;
use crate::util::process::Child;

/// A process on a hung card may never die.
const FINAL_WAIT: Duration = Duration::from_secs(4);

pub fn between(uuids: [&str; 2], program: &Path, timeout: Duration) -> PeerCopy {
    let mut command = Command::new(program);
    command.arg("--peer-copy").env("CUDA_VISIBLE_DEVICES", uuids.join(","));
    let ((results, result), (exits, exited)) = (mpsc::channel(), mpsc::channel());
    let on_line = move |_, line: &[u8]| {
        let _ = parse(String::from_utf8_lossy(line).trim()).map(|copy| results.send(copy));
    };
    // `exits` stays open here, so that a signal to the launcher is not taken for a result.
    let on_exit = {
        let exits = exits.clone();
        move |exit: Option<_>| drop(exit.map(|exit| exits.send(exit)))
    };
    let child = match Child::spawn(command, &[], on_line, on_exit) {
        Ok(child) => child,
        Err(error) => return PeerCopy::Failed(format!("{}: {error}", program.display())),
    };
    let no_result = match exited.recv_timeout(timeout) {
        Ok(exit) => PeerCopy::Failed(format!("its process {exit}{}", exit.last_output())),
        Err(_) => {
            child.kill();
            let _ = exited.recv_timeout(FINAL_WAIT);
            PeerCopy::Hung(timeout)
        }
    };
    result.try_recv().unwrap_or(no_result)
}

fn parse(line: &str) -> Option<PeerCopy> {
    let result = line.strip_prefix("peer-copy ")?;
    Some(match result.split_once(' ').unwrap_or((result, "")) {
        ("intact", _) => PeerCopy::Intact,
        ("unavailable", _) => PeerCopy::Unavailable,
        ("corrupt", detail) => PeerCopy::Corrupt(detail.into()),
        ("failed", detail) => PeerCopy::Failed(detail.into()),
        _ => return None,
    })
}
