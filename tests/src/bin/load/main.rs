//! Loads `serve` with clients, some of which hang up, and kills a rank in their midst. Whoever
//! stays must get the answer of a quiet server, and no process may grow.

mod clients;
mod growth;
mod heap;
mod request;

use std::time::Instant;

use clap::Parser;
use crynux_tests::{Launch, Random, Served, Tiny};

use clients::Clients;
use growth::Growth;
use heap::HeapProbe;
use request::Request;

/// Each kind of request is asked alone first, and then about this many times in the clients.
const REPEATS: u32 = 10;

/// Loads `serve` on two CPU ranks with a tiny model, and checks every answer.
#[derive(Parser)]
struct Options {
    /// After a fifth as many that warm the server up
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(100..))]
    requests: u32,

    /// How many ask at once; the server's queue holds half of them
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(2..=512))]
    clients: u32,

    /// Decides the requests, who hangs up and when, and the rank that is killed
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
}

fn main() {
    let Options { requests, clients: count, seed } = Options::parse();
    let (mut random, model) = (Random(seed), Tiny::get().model("llama"));
    let probe = HeapProbe::build();
    let serve = probe.attach(Launch::new("serve")).on_cpu(2).option("--model", &model);
    let mut served = Served::start(serve.option("--max-queue", (count / 2).to_string()));
    served.wait_until_ready();

    let cases = (0..requests / REPEATS).map(|_| {
        let request = Request::random(&model, &mut random);
        let quiet = request.answer(request.send(&served).into());
        (request, quiet)
    });
    let clients = Clients { served: &served, cases: cases.collect(), count };
    let mut growth = Growth::from_now(&served, &probe);
    clients.run(requests / 5, &mut random, || ());
    growth.mark_warm();

    let (ranks, started) = (served.ranks(), Instant::now());
    let victim = ranks[random.below(ranks.len())];
    let counts = clients.run(requests, &mut random, || victim.signal(libc::SIGKILL));
    println!("{requests} requests of {count} clients in {:.0?}, seed {seed}", started.elapsed());
    println!("{counts}");
    let now = served.ranks();
    let is_replaced = now.len() == ranks.len()
        && ranks.iter().all(|rank| now.contains(rank) == (*rank != victim));
    assert!(is_replaced, "the kill of {victim:?} turned {ranks:?} into {now:?}");
    growth.check(requests, |more| {
        println!("{more} more:\n{}", clients.run(more, &mut random, || ()))
    });

    served.launch.process().signal(libc::SIGTERM);
    let end = served.launch.finish();
    assert!(end.status.success(), "{}:\n{}", end.status, end.stderr);
}
