//! Speaks the rank protocol without libtorch, and misbehaves as [`crynux_tests::injection`] describes.
//! Its tokens depend on the job alone, and it waits for no peer unless it is injected to.

mod rank;
mod script;

use std::env;
use std::fs::File;
use std::sync::Arc;

use crynux_protocol::frames;
use crynux_protocol::message::{PROGRESS_VARIABLE, SOCKET_VARIABLE};
use crynux_protocol::progress::{HEARTBEAT, ProgressRecord};
use crynux_tests::injection::Moment;
use ipc_channel::ipc::{self, IpcSender};

use rank::Rank;
use script::Script;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    let script = Script::read()?;
    let record = format!("/proc/self/fd/{}", env::var(PROGRESS_VARIABLE)?);
    let progress =
        Arc::new(ProgressRecord::map(&File::options().read(true).write(true).open(record)?)?);
    let heart = progress.clone();
    std::thread::spawn(move || {
        loop {
            heart.beat();
            std::thread::sleep(HEARTBEAT);
        }
    });
    for (name, value) in env::vars_os() {
        let setting = format!("{}={}", name.display(), value.display());
        if setting.starts_with("NCCL_") || setting.starts_with("CUDA_") {
            script.note(&setting)?;
        }
    }
    script.inject(Moment::Start, &[])?;

    let (their_commands, commands) = ipc::bytes_channel()?;
    let (reports, their_reports) = ipc::bytes_channel()?;
    IpcSender::connect(env::var(SOCKET_VARIABLE)?)?.send((their_commands, their_reports))?;
    let mut rank = Rank::new(script, progress);
    while let Some(command) = frames::receive(|| commands.recv().ok())? {
        if let Some(answer) = rank.answer(command)? {
            reports.send(&answer)?;
        }
    }
    Ok(())
}
