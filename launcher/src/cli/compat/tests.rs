use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches};

use super::{DIALECTS, ServerOptions, TorchrunOptions, rewrite};
use crate::cli::app::Cli;
use crate::cli::options::SharedOptions;
use crate::devices::Replicas;
use crate::ranks::cluster::ClusterOptions;

fn words(line: &str) -> Vec<OsString> {
    line.split(' ').map(Into::into).collect()
}

/// The line in our own spellings, or the error.
fn rewritten(line: &str) -> String {
    match rewrite(&Cli::command(), words(&format!("x {line}"))) {
        Ok(it) => it.words[1..].join(" ".as_ref()).into_string().unwrap(),
        Err(error) => error,
    }
}

fn parse(line: &str) -> Result<clap::ArgMatches, String> {
    let words = rewrite(&Cli::command(), words(&format!("x {line}")))?.words;
    let mut matches = Cli::command().try_get_matches_from(words).map_err(|it| it.to_string())?;
    Ok(matches.remove_subcommand().unwrap().1)
}

fn read<T: FromArgMatches>(matches: &clap::ArgMatches) -> T {
    T::from_arg_matches(matches).unwrap()
}

#[test]
fn options_are_respelled_and_values_and_programs_are_not() {
    for (line, wanted) in [
        ("serve m -tp 2 -pp=1", "serve m --tensor-parallel-size 2 --pipeline-parallel-size=1"),
        (
            "--log warn serve -hf a_b:Q4_0 -c 0",
            "--log warn serve --model a_b:Q4_0 --max-model-len 0",
        ),
        ("serve --max_model_len=1_0 --api_key -tp", "serve --max-model-len=1_0 --api-key -tp"),
        ("serve -ngl -1 --jinja -fa m --tool_call_parser=x", "serve m"),
        ("serve -fa on --reasoning-parser qwen3 m --no_such", "serve m --no_such"),
        (
            "exec --nproc=2 --tee 3 a.py --log_dir x -t",
            "exec --nproc-per-node=2 a.py --log_dir x -t",
        ),
        ("exec --node_rank 0 -m a --nproc 2", "exec --node-rank 0 -m a --nproc 2"),
        ("exec --role serve -- --log_dir", "exec --role serve -- --log_dir"),
        ("serve --no-mmap --swap-space 4 -ep --disable-log-requests m", "serve m"),
        (
            "serve --kv-cache-dtype fp8_e4m3 --max-num-batched-tokens=8k -t -1 m",
            "serve --kv-cache=fp8 --chunk-tokens=8000 m",
        ),
        ("serve -t 3 -ub x --kv-cache", "serve --threads=3 --chunk-tokens=x --kv-cache"),
        ("chat -m a -tp 2 -c 8K", "chat --model a --tensor-parallel-size 2 --max-model-len 8K"),
        ("run --prompt --top_k -tp", "run --prompt --top_k -tp"),
    ] {
        assert_eq!(rewritten(line), wanted);
    }
    let warnings = rewrite(&Cli::command(), words("x serve --jinja")).unwrap().warnings;
    assert_eq!(warnings, ["--jinja is ignored: that is always on"]);
}

#[test]
fn every_refusal_and_conflict_is_reported_as_it_was_typed() {
    let errors = rewritten("serve --hf_token secret --model m -sm=row");
    let wanted = "--hf_token is not supported: set HF_TOKEN\n\
                  -sm is not supported: use --mode tensor-parallel or --mode device-map";
    assert_eq!(errors, wanted);
    for (line, pair) in [
        ("serve a --model b", "the model as an argument and --model"),
        ("serve --listen a:1 --port=2", "--listen and --port"),
        ("serve -tp 2 --ranks 2", "-tp and --ranks"),
        ("chat -tp 2 --mode auto", "-tp and --mode"),
        ("serve --context 1 -c 1", "--context and -c"),
        ("exec --ranks 2 --nproc_per_node 2 a.py", "--ranks and --nproc_per_node"),
    ] {
        assert_eq!(rewritten(line), format!("{pair} set the same thing; give one"));
    }
    assert_eq!(rewritten("serve -m a --model b"), "serve --model a --model b");
}

#[test]
fn several_names_follow_one_option_and_only_a_missing_model_is_taken_from_them() {
    for (line, names, model) in [
        ("m --served-model-name a b c --port 1", "a b c", Some("m")),
        ("--served_model_name a b --model m", "a b", None),
        ("--served-model-name a,b m", "a b", Some("m")),
        ("--served-model-name a b m --port 1", "a b", Some("m")),
    ] {
        let matches = parse(&format!("serve {line}")).unwrap();
        let given: Vec<String> = matches.get_many("served_names").unwrap().cloned().collect();
        assert_eq!(given.join(" "), names, "{line}");
        assert_eq!(matches.get_one("model_argument").map(String::as_str), model, "{line}");
    }
}

#[test]
fn the_last_of_a_repeated_option_counts() {
    let line =
        "exec --master_port 1 --local-ranks-filter 1 --master-port=2 --local_ranks_filter= a";
    let job = read::<TorchrunOptions>(&parse(line).unwrap()).job();
    assert_eq!((job.master_port, job.shown_local_ranks), (Some(2), vec![]));
    let options: ServerOptions = read(&parse("serve --port 1 --port 2").unwrap());
    assert_eq!(options.address("a:3".into()), "a:2");
    assert_eq!(planned("-c 1 --max_model_len 2").unwrap(), "None 1 Auto Some(2)");
}

#[test]
fn the_dialects_name_real_options_and_hide_none() {
    let root = Cli::command();
    for dialect in DIALECTS {
        let command = root.find_subcommand(dialect.command).unwrap();
        let has = |name: &str| {
            command
                .get_arguments()
                .any(|it| it.get_long().is_some_and(|it| name == format!("--{it}")))
        };
        let advice = dialect.refused.iter().flat_map(|row| row.1.split([' ', ';', ',']));
        let advised = advice.filter(|word| word.starts_with("--"));
        let translated = dialect.translated.iter().map(|row| row.0);
        for ours in dialect.renamed.iter().map(|row| row.1).chain(translated).chain(advised) {
            assert!(has(ours), "{ours}");
        }
        let ignored = dialect.ignored.iter().map(|row| row.0);
        let others = dialect.renamed.iter().chain(dialect.refused).map(|row| row.0);
        for theirs in ignored.chain(others).flat_map(|spellings| spellings.split(' ')) {
            assert!(theirs.starts_with('-') && !has(theirs), "{theirs}");
        }
        for id in dialect.conflicts.iter().flat_map(|&(one, other)| [one, other]) {
            assert!(command.get_arguments().any(|it| it.get_id() == id), "{id}");
        }
    }
}

/// As `ranks replicas mode context`, or the error.
fn planned(options: &str) -> Result<String, String> {
    let matches = parse(&format!("serve {options}"))?;
    let (mut shared, mut replicas): (SharedOptions, Replicas) = (read(&matches), read(&matches));
    let applied =
        read::<ServerOptions>(&matches).apply(&mut shared, &mut replicas, &read(&matches));
    applied.map_err(|failure| failure.message)?;
    let (ranks, plan) = (shared.devices.ranks, shared.plan);
    Ok(format!("{ranks:?} {} {:?} {:?}", replicas.replicas, plan.mode, plan.context))
}

#[test]
fn vllm_s_sizes_give_the_ranks_the_replicas_and_the_mode() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "0123456789abcdef").unwrap();
    let two_machines = format!(
        "--nnodes 2 --node-rank 0 --rendezvous a --secret-file {}",
        secret.path().display()
    );
    for (options, wanted) in [
        ("--replicas 2 --context 9", "None 2 Auto Some(9)"),
        ("-tp 1 -c 32K", "Some(1) 1 Auto Some(32768)"),
        ("-tp 4 -c 25.6k", "Some(4) 1 TensorParallel Some(25600)"),
        ("-pp 3 -tp 1 -c -1", "Some(3) 1 DeviceMap None"),
        ("-dp 2 -c 77", "Some(2) 2 Auto Some(77)"),
        ("-dp 3 -tp 2", "Some(6) 3 TensorParallel None"),
        ("--replicas 3 -tp 2", "Some(6) 3 TensorParallel None"),
        (&format!("-tp 8 {two_machines}"), "Some(4) 1 TensorParallel None"),
    ] {
        assert_eq!(planned(options).as_deref(), Ok(wanted), "{options}");
    }
    for (options, wanted) in [
        ("-tp 2 -pp 2", "use --tensor-parallel-size 4 or"),
        ("-tp 64 -dp 2", "128 ranks, and a machine runs at most 64"),
        (&format!("-tp 3 {two_machines}"), "3 ranks, which 2 machines cannot share"),
        ("-c NaNk", "a number such as 32768"),
    ] {
        let error = planned(options).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn other_programs_sources_of_drafts_become_ours_or_are_refused_by_name() {
    let source = |options: &str| -> Result<String, String> {
        let matches = parse(&format!("serve {options}"))?;
        let mut shared: SharedOptions = read(&matches);
        let options: ServerOptions = read(&matches);
        assert!(options.apply(&mut shared, &mut read(&matches), &read(&matches)).is_ok());
        Ok(format!("{:?} {:?}", shared.plan.draft, shared.plan.speculate))
    };
    for (options, wanted) in [
        ("-md a.gguf --draft-max 16 -ngld 99", r#"Some("a.gguf") None"#),
        ("-hfd a/b:Q8_0 --spec-type draft-simple,ngram-mod", r#"Some("a/b:Q8_0") Some(Auto)"#),
        ("--spec-type none", "None Some(Off)"),
        (r#"-sc {"model":"a/b","num_speculative_tokens":5}"#, r#"Some("a/b") None"#),
        (r#"--speculative_config {"method":"qwen3_next_mtp","model":"a/b"}"#, "None None"),
        (r#"-sc {"model":"ngram","method":null}"#, "None None"),
    ] {
        assert_eq!(source(options).as_deref(), Ok(wanted), "{options}");
    }
    for (options, wanted) in [
        (r#"-sc {"method":"eagle3","model":"a/b"}"#, "the method eagle3 is not supported"),
        (r#"-sc {"model":"a/b","revision":"v2"}"#, "its revision is not supported"),
        (r#"-sc {"model":"a/b"} --draft c"#, "set the same thing"),
        ("-sc ngram", "must be a JSON object"),
        ("--spec-type draft-mtp,draft-dflash", "draft-dflash is not supported"),
        ("--draft 16", "--speculate takes a number"),
    ] {
        let error = source(options).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn host_and_port_each_replace_their_part_of_the_address() {
    for (options, listen, wanted) in [
        ("--port 9", "0.0.0.0:8000", "0.0.0.0:9"),
        ("--port 9", "[::1]:8000", "[::1]:9"),
        ("--port 9", "8000", "127.0.0.1:9"),
        ("--host ::1", "7", "[::1]:7"),
        ("--host localhost --port 9", "[::]:7", "localhost:9"),
        ("m", "7", "7"),
    ] {
        let options: ServerOptions = read(&parse(&format!("serve {options}")).unwrap());
        assert_eq!(options.address(listen.into()), wanted);
    }
}

#[test]
fn torchrun_s_options_give_the_machines_and_where_they_meet() {
    let cluster = |options: &str| -> Result<String, String> {
        let matches = parse(&format!("exec {options} a.py"))?;
        let cluster = read::<TorchrunOptions>(&matches).cluster(&read(&matches));
        let ClusterOptions { nnodes, rendezvous, .. } = cluster.map_err(|it| it.message)?;
        Ok(format!("{nnodes:?} {}", rendezvous.unwrap_or_default()))
    };
    for (options, wanted) in [
        ("--standalone --nnodes=1:1 --master_port 7", "Some(1) "),
        ("--node_rank 0 --rdzv_backend c10d --rdzv_endpoint localhost:0", "Some(1) localhost:0"),
        ("--nnodes 2:2 --master-addr gpu0", "Some(2) gpu0"),
        ("--nnodes 2 --master-addr [fd00::1] --master-port 29500", "Some(2) [fd00::1]:29600"),
        ("--nnodes 2 --master-port 65535", "Some(2) :65435"),
        ("--nnodes 2 --master-port 1 --rendezvous a:2", "Some(2) a:2"),
        ("--nnodes 2 --master-addr a --rdzv-endpoint b:2", "Some(2) b:2"),
    ] {
        assert_eq!(cluster(options).as_deref(), Ok(wanted), "{options}");
    }
    for (options, wanted) in [
        ("--standalone --nnodes 2", "is for one machine"),
        ("--nnodes 1:4", "cannot grow or shrink"),
        ("--rdzv-backend etcd", "static, c10d"),
        ("--nproc-per-node xpu", "gpu, cpu or auto"),
        ("-m --no_python", "cannot be used with"),
    ] {
        let error = cluster(options).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}
