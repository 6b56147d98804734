//! Runs the chats, on a thread for each client.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::calibration::{TokenScale, calibrate};
use super::client::ChatSettings;
use super::error::RequestError;
use super::report::Outcome;
use super::words::{Purpose, message};
use super::{ApiClient, Load, ServeBenchError, ServeReport};
use crate::util::os;
use crate::util::random_u64;

/// For open files other than the clients' connections.
const SPARE_DESCRIPTORS: u64 = 64;

/// Requests that fail once the timing has begun are in the report, and are no error.
pub fn serve(
    client: &ApiClient,
    model: Option<String>,
    load: Load,
) -> Result<ServeReport, ServeBenchError> {
    let seed = load.seed.unwrap_or_else(|| random_u64() as u32);
    let clients = load.clients.min(load.chats());
    let load = Load { clients, chats: Some(load.chats()), seed: Some(seed), ..load };
    os::raise_descriptor_limit(u64::from(clients) + SPARE_DESCRIPTORS);

    let model = model.map_or_else(|| client.first_model(), Ok)?;
    let (settings, scale) = calibrate(client, model, &load, seed)
        .map_err(|cause| ServeBenchError::Chat { url: client.url.clone(), cause })?;
    let system = (load.system_tokens > 0)
        .then(|| message(seed, Purpose::System, scale.words_in_message(load.system_tokens)));
    let progress = ProgressBar::new(u64::from(load.chats()) * u64::from(load.turns));
    let is_stopped = AtomicBool::new(false);
    let chats = Chats { client, settings, scale, load, seed, system, progress, is_stopped };

    let start = Instant::now();
    let outcomes = chats.run().map_err(ServeBenchError::Threads)?;
    let elapsed = start.elapsed();
    chats.progress.finish_and_clear();
    Ok(ServeReport::new(&client.url, chats.settings, load, &outcomes, elapsed))
}

struct Chats<'a> {
    client: &'a ApiClient,
    settings: ChatSettings,
    scale: TokenScale,
    load: Load,
    seed: u32,
    system: Option<Value>,
    progress: ProgressBar,
    /// Set once the server is gone or hangs, when every further request would only wait and fail.
    is_stopped: AtomicBool,
}

impl Chats<'_> {
    fn run(&self) -> io::Result<Vec<Outcome>> {
        // Each client has a fixed share, or one that is refused at once would use up all the chats.
        let share = |first| (first..self.load.chats()).step_by(self.load.clients as usize);
        thread::scope(|scope| {
            let spawn = |first| {
                let client = move || Vec::from_iter(share(first).flat_map(|chat| self.chat(chat)));
                thread::Builder::new().spawn_scoped(scope, client)
            };
            let clients: io::Result<Vec<_>> = (0..self.load.clients).map(spawn).collect();
            let clients = clients.inspect_err(|_| self.stop())?;
            Ok(clients.into_iter().flat_map(|it| it.join().expect("no client panics")).collect())
        })
    }

    /// A failed request ends its chat.
    fn chat(&self, chat: u32) -> Vec<Outcome> {
        let (mut messages, mut outcomes) = (Vec::from_iter(self.system.clone()), Vec::new());
        for turn in (0..self.load.turns).take_while(|_| !self.is_stopped.load(Ordering::Relaxed)) {
            let words = match turn {
                0 => self.scale.words_in_prompt(self.load.prompt_tokens),
                _ => self.scale.words_in_message(self.load.turn_tokens),
            };
            messages.push(message(self.seed, Purpose::Turn { chat, turn }, words));
            match self.client.chat(&self.settings, &messages, self.load.new_tokens) {
                Ok(reply) => {
                    messages.push(json!({"role": "assistant", "content": reply.text}));
                    outcomes.push(Outcome { turn, result: Ok(reply.measured) });
                    self.progress.inc(1);
                }
                Err(error) => {
                    if matches!(error, RequestError::Connection(_) | RequestError::Timeout(_)) {
                        self.stop();
                    }
                    outcomes.push(Outcome { turn, result: Err(error) });
                    self.progress.inc((self.load.turns - turn).into());
                    break;
                }
            }
        }
        outcomes
    }

    fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }
}
