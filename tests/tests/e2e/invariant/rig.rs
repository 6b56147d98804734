use crynux_tests::Launch;

pub fn invariant(ranks: usize, threads: usize) -> Launch {
    let launch = Launch::new("run").args(["--device", "cpu", "--numerics", "invariant"]);
    launch.option("--ranks", ranks.to_string()).option("--threads", threads.to_string())
}
