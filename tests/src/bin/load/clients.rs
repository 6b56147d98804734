//! Clients that ask at once, try again on 429, and sometimes hang up.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crynux_tests::{Random, Reply, Served};
use serde_json::Value;

use crate::request::Request;

/// Shorter than `Retry-After`, to keep the queue full.
const RETRY_MS: usize = 100;
/// A queue that stays full for this long has lost its places.
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Clients<'a> {
    pub served: &'a Served,
    /// Each with the answer that it got alone.
    pub cases: Vec<(Request, Vec<Value>)>,
    pub count: u32,
}

#[derive(Default)]
pub struct Counts {
    stayed: AtomicUsize,
    left: AtomicUsize,
    retries: AtomicUsize,
}

impl Clients<'_> {
    /// Calls `midway` when half of the requests have been taken up.
    pub fn run(&self, requests: u32, random: &mut Random, midway: impl Fn() + Sync) -> Counts {
        let seeds: Vec<_> = (0..requests).map(|_| random.word()).collect();
        let (next, counts) = (AtomicUsize::new(0), Counts::default());
        let client = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            for index in indices.take_while(|&index| index < seeds.len()) {
                if index == seeds.len() / 2 {
                    midway();
                }
                self.ask(Random(seeds[index]), &counts);
            }
        };
        thread::scope(|scope| {
            for _ in 0..self.count {
                scope.spawn(client);
            }
        });
        counts
    }

    fn ask(&self, mut random: Random, counts: &Counts) {
        let (request, quiet) = &self.cases[random.below(self.cases.len())];
        if random.below(5) > 0 {
            let answer = request.answer(self.admitted(request, &mut random, counts));
            assert_eq!(&answer, quiet, "the answer to {} has changed", request.body);
            counts.stayed.fetch_add(1, Relaxed);
            return;
        }
        if request.is_streamed() {
            // With no chunk read, it may still be in the queue.
            let chunks = random.below(quiet.len());
            let mut reply = self.admitted(request, &mut random, counts);
            std::iter::from_fn(|| reply.chunk()).take(chunks).for_each(drop);
        } else {
            // Nothing shows how far it has come. Only a refusal is quick.
            let wait = Duration::from_millis(1 + random.below(200) as u64);
            retry(&mut random, counts, || {
                let (connection, mut start) = (request.send(self.served), [0; 12]);
                connection.set_read_timeout(Some(wait)).unwrap();
                let is_refused = connection.peek(&mut start).is_ok() && start.ends_with(b"429");
                (!is_refused).then_some(())
            });
        }
        counts.left.fetch_add(1, Relaxed);
    }

    fn admitted(&self, request: &Request, random: &mut Random, counts: &Counts) -> Reply {
        let attempt = || Some(Reply::from(request.send(self.served))).filter(|it| it.status != 429);
        retry(random, counts, attempt)
    }
}

fn retry<T>(random: &mut Random, counts: &Counts, attempt: impl Fn() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(started.elapsed() < TIMEOUT, "the queue never has room");
        counts.retries.fetch_add(1, Relaxed);
        thread::sleep(Duration::from_millis(random.below(2 * RETRY_MS) as u64));
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:6} stayed, and got their quiet answer", self.stayed.load(Relaxed))?;
        writeln!(f, "{:6} hung up", self.left.load(Relaxed))?;
        writeln!(f, "{:6} retries after 429", self.retries.load(Relaxed))
    }
}
